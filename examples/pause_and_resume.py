"""A graph pauses for approval, its process exits, and a new process finishes the run.

With no arguments, this runs both steps on a temporary SQLite file. To run them yourself:

    python pause_and_resume.py start refunds.db
    python pause_and_resume.py approve refunds.db

A Postgres URL works in place of the file.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_compat import SQLSaver

THREAD = {"configurable": {"thread_id": "order-1042"}}


class Refund(TypedDict, total=False):
    prices: list[int]
    total: int
    outcome: str


def report(text):
    print(f"[process {os.getpid()}] {text}", flush=True)


def add_up(state):
    report("adding up the order")
    return {"total": sum(state["prices"])}


def review(state):
    approved = interrupt(f"Refund {state['total']} EUR?")
    return {"outcome": f"refunded {state['total']} EUR" if approved else "declined"}


def start(graph):
    result = graph.invoke({"prices": [30, 12]}, THREAD)
    report(f"paused: {result['__interrupt__'][0].value}")


def approve(graph):
    waiting = graph.get_state(THREAD).interrupts
    if not waiting:
        sys.exit("Nothing is waiting for approval. Run the start step first.")
    report(f"approving: {waiting[0].value}")
    report(f"finished: {graph.invoke(Command(resume=True), THREAD)['outcome']}")


STEPS = {"start": start, "approve": approve}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", nargs="?", choices=STEPS)
    parser.add_argument("database", nargs="?", default="refunds.db")
    arguments = parser.parse_args()
    if arguments.step:
        builder = StateGraph(Refund).add_sequence([add_up, review]).add_edge(START, "add_up")
        with SQLSaver(arguments.database) as saver:
            STEPS[arguments.step](builder.compile(checkpointer=saver))
        return
    with tempfile.TemporaryDirectory() as folder:
        for step in STEPS:
            subprocess.run([sys.executable, __file__, step, Path(folder, "refunds.db")], check=True)


if __name__ == "__main__":
    main()
