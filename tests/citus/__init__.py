"""The suite for a real Citus cluster. It is collected only if LANGGRAPH_COMPAT_TEST_CITUS has the cluster's URL."""
