"""Rows as LangGraph.js writes them. See docs/langgraph-js.md."""
