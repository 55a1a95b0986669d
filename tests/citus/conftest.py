import os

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
