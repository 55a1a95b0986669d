"""Python's view of threads that are stored as LangGraph.js stores them."""
