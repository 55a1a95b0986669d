import pytest

from langgraph_compat.runs.run import open_runs
from tests.runs.desk import PAIRWISE, Desk
from tests.support.processes import wait_until


@pytest.fixture(params=PAIRWISE, ids="-".join)
def desk(request, make_database):
    kind, layout, mode, durability, channel = request.param
    with Desk(make_database(kind), mode, durability, channel, layout=layout) as desk:
        yield desk


@pytest.fixture
def plain(database):
    """A desk with every default, on each database."""
    with Desk(database) as desk:
        yield desk


@pytest.fixture(autouse=True)
def no_run_is_left_open():
    before = set(open_runs)
    yield
    wait_until(lambda: set(open_runs) <= before, patience=5)
