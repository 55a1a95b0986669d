import os
from pathlib import Path

import pytest

from tests.faults.conftest import journal, layout, pytest_terminal_summary, rng, state, tally  # noqa: F401
from tests.support.citus import CITUS_VARIABLE, Cluster

collect_ignore_glob = [] if os.environ.get(CITUS_VARIABLE) else ["test_*.py"]


@pytest.fixture(scope="package")
def cluster():
    with Cluster(os.environ[CITUS_VARIABLE]) as cluster:
        yield cluster


@pytest.fixture
def postgres_server(cluster):
    return cluster


@pytest.fixture
def kind():
    return "postgres"


@pytest.fixture
def entrances(cluster, database):
    """The database through the coordinator, and through each worker."""
    return [database, *(cluster.through(worker, database) for worker in cluster.workers)]


def pytest_collection_modifyitems(items):
    """Reused tests can have cases of their own on SQLite."""
    for item in [*items]:
        is_on_sqlite = hasattr(item, "callspec") and item.callspec.params.get("kind") == "sqlite"
        if is_on_sqlite and item.path.parent == Path(__file__).parent:
            items.remove(item)
