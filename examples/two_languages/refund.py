"""Python starts a refund, stock LangGraph.js approves it, and Python pays it, all in one SQLite file.

Run `npm install` in this folder once, then `python refund.py`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_compat import SQLSaver

FOLDER = Path(__file__).parent
THREAD = {"configurable": {"thread_id": "order-1042"}}


class Refund(TypedDict, total=False):
    prices: list[int]
    total: int
    approver: str
    outcome: str


def add_up(state):
    print("[python] adding up the order")
    return {"total": sum(state["prices"])}


def review(state):
    return {"approver": interrupt(f"Who approves {state['total']} EUR?")}


def pay(state):
    account = interrupt("Which account?")
    return {"outcome": f"{state['total']} EUR to {account}, approved by {state['approver']}"}


def main():
    if not (FOLDER / "node_modules").exists():
        sys.exit(f"Run `npm install` in {FOLDER} first.")
    builder = StateGraph(Refund).add_sequence([add_up, review, pay]).add_edge(START, "add_up")
    with tempfile.TemporaryDirectory() as scratch:
        database = Path(scratch, "refunds.db")
        with SQLSaver(database, layout="js") as saver:
            graph = builder.compile(checkpointer=saver)
            paused = graph.invoke({"prices": [30, 12]}, THREAD)
            print("[python] paused:", paused["__interrupt__"][0].value, flush=True)

            subprocess.run(["node", FOLDER / "refund.mjs", database], check=True)

            print("[python] answering:", graph.get_state(THREAD).interrupts[0].value)
            print("[python] finished:", graph.invoke(Command(resume="the card"), THREAD)["outcome"])


if __name__ == "__main__":
    main()
