"""Threads copied between the stock savers of both languages, against runs that never crossed."""

import pytest

from tests.js import twins
from tests.js.crossing import LANGUAGES, copy_thread, play, shared_database
from tests.js.scenarios import SCENARIOS
from tests.js.sides import JsSide, PythonSide, needs_node
from tests.support import KINDS, official_saver

pytestmark = needs_node


@pytest.fixture(scope="module", params=KINDS)
def pair(request):
    """A database for each language, and the official Python saver on its own."""
    with (
        shared_database(request, request.param) as python,
        shared_database(request, request.param) as js,
        official_saver(python) as saver,
    ):
        yield {"python": python, "js": js, "saver": saver, "kind": request.param}


@pytest.mark.parametrize("first", LANGUAGES)
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_thread_copied_before_every_act_runs_as_if_it_never_crossed(pair, name, first):
    graph, _, needs_graph, _ = SCENARIOS[name]
    thread = f"{name}-{first}"

    def side_for(language, number):
        if number:
            source = pair["js" if language == "python" else "python"]
            copy_thread(source, pair[language], thread, language, twins.compiled(graph) if needs_graph else None)
        if language == "js":
            return JsSide(pair["js"], graph, thread)
        return PythonSide(pair["saver"], graph, thread)

    play(name, first, side_for, pair["kind"])
