"""Tests of the other suites, on distributed tables."""

# ruff: noqa: F401
import pytest

from tests.saver.test_conformance import test_all_81_cases_pass
from tests.saver.test_parity import compare_with_official
from tests.sessions.test_sessions import test_listing as test_sessions_are_listed
from tests.support.savers import LAYOUTS


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_get_the_official_answers(seed, cluster, make_database):
    """The official saver fails on distributed tables, so its own are plain."""
    with cluster.database_without_citus() as official:
        compare_with_official(
            seed,
            {"official": official} | {name: make_database("postgres") for name in LAYOUTS},
            official_reads_ours=False,
        )
