"""The databases that LangGraph.js wrote."""

import json

from fixtures.js.generate import FOLDER
from fixtures.python.tables import load_rows
from tests.js.scenarios import SCENARIOS, uncrossed
from tests.support import connect


def restore(folder, kind, target):
    golden = json.loads((FOLDER / folder / f"{kind}.json").read_text(encoding="utf-8"))
    with connect(target) as connection:
        for table, statements in golden["schema"].items():
            for statement in statements:
                connection.execute(statement)
            load_rows(connection, table, golden["rows"][table])


def finish(side, name, done):
    scenario, (turns, _) = SCENARIOS[name], uncrossed(name, side.language)
    if scenario.same_tasks:
        assert side.state() == turns[done].before, name
    assert [side.act(act) for act in scenario.acts[done:]] == [turn.outcome for turn in turns[done:]], name
    assert side.state() == turns[-1].after, name
