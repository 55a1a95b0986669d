"""The benchmark's workloads run and end in the right state, and its goals are judged rightly. No time is asserted."""

import pytest

from benchmarks import tenfold, turns
from benchmarks.catalog import HEADLINE, LENT, WORKLOADS
from benchmarks.reporting import Result, missed_goals
from benchmarks.savers import Contender
from tests.support import run_sql

ON_DISK = [name for name, workload in WORKLOADS.items() if not workload.in_memory]


@pytest.mark.parametrize(
    ("name", "kind", "saver"),
    [(name, WORKLOADS[name].databases[0], "compact") for name in ON_DISK]
    + [(name, "postgres", "official") for name in [*HEADLINE, *LENT]],
)
def test_a_workload_stores_its_threads(name, kind, saver, make_database):
    workload = WORKLOADS[name]
    source = make_database(kind) if workload.copies else ""
    contender = Contender(saver, make_database(kind), workload.encrypted, workload.lent, source)
    contender.setup()
    workload.run(contender, 1)
    assert run_sql(contender.target, "SELECT count(*) FROM checkpoints")[0][0] >= 3


def test_only_the_goals_that_are_missed_are_listed():
    results = {
        ("agent", "sqlite", "official"): Result(seconds=6, disk=100, memory=0),
        ("agent", "sqlite", "python"): Result(seconds=4, disk=100, memory=0),
        ("agent", "sqlite", "compact"): Result(seconds=3, disk=4, memory=0),
        ("counter", "postgres", "official"): Result(seconds=1, disk=1, memory=0),
        ("counter", "postgres", "python"): Result(seconds=2, disk=9, memory=0),
    }
    assert list(missed_goals(results)) == [
        ["agent", "sqlite", "compact", "smaller by 25.00x", "73x"],
        ["counter", "postgres", "python", "faster by 0.50x", "1x"],
    ]


def test_growth_is_judged_by_the_data_unless_memory_is_bounded():
    usual, large = tenfold.Cost(size=2, cpu=1, seconds=1, memory=10), tenfold.Cost(20, 11, 40, 90)
    assert tenfold.missed_goals(tenfold.Case("all"), usual, large) == ["seconds"]
    assert tenfold.missed_goals(tenfold.Case("a page", has_bounded_memory=True), usual, large) == ["seconds", "memory"]


@pytest.mark.parametrize(("part", "cases"), [("sidebar", 8), ("summarized", 20), ("long-thread", 8)])
def test_each_kind_of_tenfold_case_gets_what_it_expects(part, cases, postgres_server, monkeypatch):
    monkeypatch.setattr(tenfold, "isolated", lambda function, *arguments: (function(*arguments), 0))
    assert len(list(tenfold.PARTS[part](postgres_server, 0.02))) == cases


def test_a_turn_on_the_official_saver_counts_one_sync_for_each_write(make_database, monkeypatch):
    monkeypatch.setattr(turns, "ROUNDS", 1)
    (contender := Contender("official", make_database("sqlite"))).setup()
    _, syncs = turns.sqlite_counts("short threads", contender)
    assert syncs == 3 * 9  # a turn with a tool call has 5 checkpoints and 4 tasks
