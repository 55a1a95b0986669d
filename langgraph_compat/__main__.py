from langgraph_compat.cli import main

main()
