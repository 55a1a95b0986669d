import os
import random
from collections import Counter
from urllib.parse import urlsplit

import pytest

from tests.support import PostgresServer
from tests.support.postgres import find_binaries
from tests.support.proxy import Proxy
from tests.support.workload import EVERY_LAYOUT, WithDelta, WithTranscript

_totals = Counter()


@pytest.fixture(scope="package")
def server():
    """A server of this suite's own, which a test may restart."""
    if not find_binaries():
        pytest.skip("no Postgres server binaries, which the fault tests start and stop")
    with PostgresServer(fsync=False) as server:
        yield server


@pytest.fixture
def postgres_url(server):
    with server.database() as url:
        yield url


@pytest.fixture
def database(kind, request):
    return request.getfixturevalue("postgres_url" if kind == "postgres" else "sqlite_path")


@pytest.fixture
def proxy(postgres_url):
    with Proxy(urlsplit(postgres_url).port) as proxy:
        yield proxy


@pytest.fixture(params=EVERY_LAYOUT)
def layout(request):
    return request.param


@pytest.fixture
def state(layout):
    """The state with every kind of channel that the layout can store."""
    return WithDelta if layout == "js" else WithTranscript


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"


@pytest.fixture
def rng(request):
    return random.Random(request.node.name + os.environ.get("LANGGRAPH_COMPAT_FAULTS_SEED", ""))


@pytest.fixture
def tally():
    """Counts that are printed at the end of the run."""
    return _totals


def pytest_terminal_summary(terminalreporter):
    if _totals:
        terminalreporter.section("faults")
        for name, count in sorted(_totals.items()):
            terminalreporter.line(f"{count:>8,} {name}")
