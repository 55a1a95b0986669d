"""Python's stock agent asks to pay a refund, JS's stock agent pays the corrected amount, and Python goes on.

Run `npm install` in this folder and `pip install langchain` once, then `python refund.py`. The models are
scripted, so it needs no key. On Node 20, npm compiles better-sqlite3, which offline needs `npm_config_nodedir=/usr`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from langgraph_compat import SQLSaver

FOLDER = Path(__file__).parent
THREAD = {"configurable": {"thread_id": "order-1042"}}


class Model(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def refund(amount: int) -> str:
    """Refund an amount in EUR."""
    print(f"[python] refunding {amount} EUR")
    return f"{amount} EUR refunded"


def main():
    if not (FOLDER / "node_modules").exists():
        sys.exit(f"Run `npm install` in {FOLDER} first.")
    call = {"id": "call-1", "name": "refund", "args": {"amount": 42}}
    model = Model(messages=iter([AIMessage("", tool_calls=[call]), "You are welcome."]))
    with tempfile.TemporaryDirectory() as scratch:
        database = Path(scratch, "refunds.db")
        with SQLSaver(database, layout="js") as saver:
            review = HumanInTheLoopMiddleware({"refund": True})
            agent = create_agent(model, [refund], middleware=[review], checkpointer=saver)
            paused = agent.invoke({"messages": ["Refund my order."]}, THREAD)
            print("[python] paused for review:", paused["__interrupt__"][0].value["action_requests"][0]["args"])
            sys.stdout.flush()

            subprocess.run(["node", FOLDER / "refund.mjs", database], check=True)

            messages = agent.invoke({"messages": ["Thanks!"]}, THREAD)["messages"]
            print("[python] finished:", " / ".join(message.text for message in messages if message.text))


if __name__ == "__main__":
    main()
