"""What differs between the rows of LangGraph and of LangGraph.js, and how to turn one into the other."""
