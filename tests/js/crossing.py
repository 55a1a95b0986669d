"""Playing a scenario with the language changing at every act, and the databases for it."""

from contextlib import ExitStack, contextmanager

from langgraph_compat.transfer.copy import copy_threads
from tests.js.scenarios import SCENARIOS, take_turn, uncrossed
from tests.js.sides import ask_node

LANGUAGES = ("python", "js")
# The scenarios, with their first language, in which JS gets a turn that makes parallel delta writes.
_PARALLEL_IN_JS = {("delta_parallel", "js"), ("delta_subgraph", "js"), ("delta_updates", "python")}


@contextmanager
def shared_database(request, kind):
    """A database for a whole module, since creating one costs more than most scenarios."""
    with ExitStack() as cleanup:
        if kind == "postgres":
            target = cleanup.enter_context(request.getfixturevalue("postgres_server").database())
        else:
            target = str(request.getfixturevalue("tmp_path_factory").mktemp("js") / "checkpoints.db")
        cleanup.callback(ask_node, "close", target)
        yield target


def copy_thread(source, target, thread, layout, hints=None, **options):
    return copy_threads(source, target, thread_ids=[thread], layout=layout, graph=hints, **{"replace": True} | options)


def play(name, first, side_for, kind):
    """Check each turn against a run that never left that turn's language.

    `side_for(language, number)` gives the side that takes a turn. The turn after the last act only reads.
    """
    _, acts, _, same_tasks = SCENARIOS[name]
    for number in range(len(acts) + 1):
        language = LANGUAGES[(LANGUAGES.index(first) + number) % 2]
        side = side_for(language, number)
        turns, history = uncrossed(name, language)
        if number < len(acts):
            got, wanted = take_turn(side, acts[number])._asdict(), turns[number]._asdict()
        else:
            got, wanted = {"after": side.state()}, {"after": turns[-1].after}
            if same_tasks:
                got["history"], wanted["history"] = side.history(), history
        if not same_tasks:
            got, wanted = _without_tasks(got), _without_tasks(wanted)
        # The JS SQLite saver shuffles the parallel delta writes that it made itself, with no crossing at all.
        if (name, first) in _PARALLEL_IN_JS and (kind, language) == ("sqlite", "js"):
            got, wanted = _sorted_logs(got), _sorted_logs(wanted)
        for part in wanted:
            assert got[part] == wanted[part], f"turn {number}, in {language}: {part}"


def _without_tasks(turn):
    return {part: seen.get("values", seen) for part, seen in turn.items()}


def _sorted_logs(value):
    if isinstance(value, dict):
        return {key: sorted(item) if key == "log" else _sorted_logs(item) for key, item in value.items()}
    return list(map(_sorted_logs, value)) if isinstance(value, list) else value
