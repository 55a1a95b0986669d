"""The README's double click, run as it stands beside an official saver."""

import re
import time

from langchain.agents.middleware import HumanInTheLoopMiddleware

from langgraph_compat import SQLSaver
from tests.runs.desk import on
from tests.support import ROOT, agents, official_saver

[BLOCK] = re.findall(
    r"## One run at a time\n.*?```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL
)


def test_a_double_click_pays_twice_on_an_official_saver_and_once_here(kind, make_database, monkeypatch):
    def outcome(opened):
        refunds = []
        monkeypatch.setattr(agents.search, "func", lambda query: (refunds.append(query), time.sleep(0.5), "paid")[2])
        with opened(make_database(kind)) as saver:
            names = {"agent": agents.stock_agent(saver, middleware=[HumanInTheLoopMiddleware({"search": True})])}
            names["agent"].invoke(agents.question("t", 0), on("order-1042"))
            exec(BLOCK, names)
        return len(refunds), [type(error).__name__ for error in names["errors"] if error]

    assert outcome(official_saver) == (2, [])
    assert outcome(SQLSaver) == (1, ["ThreadBusyError"])
