"""Databases for the tests, and the rule that a skip is never quiet."""

import itertools
import os
from collections import Counter
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

import langgraph_compat
from tests.support import KINDS, PostgresDatabases, PostgresServer
from tests.support.postgres import find_binaries
from tests.support.savers import LAYOUTS

POSTGRES_VARIABLE = "LANGGRAPH_COMPAT_TEST_POSTGRES"
NO_SKIPS_VARIABLE = "LANGGRAPH_COMPAT_NO_SKIPS"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def postgres_server():
    """The server shared by this process's tests. A test that stops a server starts its own."""
    if url := os.environ.get(POSTGRES_VARIABLE):
        yield PostgresDatabases(url)
    elif find_binaries():
        with PostgresServer(fsync=False, settings={"full_page_writes": "off"}) as server:
            yield server
    else:
        pytest.skip(f"no Postgres: install its server, or set {POSTGRES_VARIABLE} to a superuser's URL")


@pytest.fixture
def make_database(request, tmp_path):
    """`make_database("postgres" | "sqlite")` gives the URL or path of a new, empty database."""
    numbers = itertools.count()
    with ExitStack() as cleanup:

        def make(kind):
            if kind == "sqlite":
                return str(tmp_path / f"checkpoints-{next(numbers)}.db")
            assert kind == "postgres", kind
            return cleanup.enter_context(request.getfixturevalue("postgres_server").database())

        yield make


@pytest.fixture
def postgres_url(make_database):
    return make_database("postgres")


@pytest.fixture
def sqlite_path(make_database):
    return make_database("sqlite")


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def database(kind, make_database):
    """A new database of each kind in turn. The `kind` fixture says which."""
    return make_database(kind)


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture
def saver(database, layout):
    """Our saver on each database, in each layout that holds Python values."""
    with langgraph_compat.SQLSaver(database, layout=layout) as saver:
        yield saver


def fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get(NO_SKIPS_VARIABLE) == "1":
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]} ({NO_SKIPS_VARIABLE}=1 makes a skip a failure)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    if reasons:
        left = "; ".join(f"{reason.removeprefix('Skipped: ')} ({count})" for reason, count in reasons.most_common())
        terminalreporter.line(f"NOT TESTED: {left}", red=True, bold=True)
