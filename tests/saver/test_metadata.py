"""Metadata is always JSON, and a filter is Postgres's containment on both databases."""

import json
import random
from uuid import UUID

import pytest

from langgraph_compat import SQLSaver
from langgraph_compat.errors import InvalidInputError
from tests.support import connect, official_saver, run_sql
from tests.support.savers import config, exact, put

KEYS = ["a", "b", "a.b", 'q"', "') OR 1=1 --", "$[0]", "é", "", "%s"]
SCALARS = [
    None,
    True,
    False,
    0,
    1,
    1.0,
    1.5,
    2**62 + 1,
    2**62,
    "1",
    "",
    "true",
    "é",
    "e",
    "a\\",
    '"',
    "%",
    "[1]",
]


def document(rng, depth):
    shape = rng.random() if depth else 1
    if shape < 0.25:
        return [document(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    if shape < 0.45:
        return {key: document(rng, depth - 1) for key in rng.sample(KEYS[:3], rng.randint(0, 2))}
    return rng.choice(SCALARS)


def part_of(rng, value):
    """Something that `value` contains, or nearly does."""
    if rng.random() < 0.15:
        return document(rng, 1)
    if isinstance(value, dict):
        return {key: part_of(rng, item) for key, item in value.items() if rng.random() < 0.7}
    if isinstance(value, list):
        parts = [part_of(rng, item) for item in reversed(value) if rng.random() < 0.7]
        return parts[0] if parts and rng.random() < 0.2 else parts
    return value


def test_a_filter_matches_what_postgres_containment_matches(database, postgres_url):
    rng = random.Random(0)
    stored = [{key: document(rng, 3) for key in rng.sample(KEYS, 5)} for _ in range(25)]
    filters = [{key: scalar} for key in KEYS[:2] for scalar in SCALARS]
    for _ in range(150):
        source = rng.choice(stored)
        filters.append({key: part_of(rng, source[key]) for key in rng.sample(list(source), rng.randint(1, 2))})
    oracle = """SELECT n - 1 FROM jsonb_array_elements(%s) WITH ORDINALITY AS t (doc, n)
        WHERE doc @> %s ORDER BY n DESC"""
    matched = 0
    with SQLSaver(database) as saver, connect(postgres_url) as postgres:
        for number, metadata in enumerate(stored):
            put(saver, {"n": number}, metadata=metadata)
        for wanted in filters:
            expected = [n for (n,) in postgres.execute(oracle, [json.dumps(stored), json.dumps(wanted)])]
            limit = rng.choice([None, None, 1])
            found = saver.list(config(), filter=wanted, limit=limit)
            assert [one.checkpoint["channel_values"]["n"] for one in found] == expected[:limit], wanted
            matched += bool(expected)
    assert 50 < matched < len(filters) - 20


def test_metadata_that_json_cannot_hold_is_stored_as_valid_json(make_database):
    def no_constants(name):
        raise AssertionError(f"{name} is not JSON")

    metadata = {"nan": float("nan"), "deep": {"a\0": ["b\0c", float("inf")]}, "nul": "a\0b", "step": 1}
    found = []
    for database in make_database("postgres"), make_database("sqlite"):
        with SQLSaver(database) as saver:
            found.append(saver.get_tuple(put(saver, {}, metadata=metadata)).metadata)
            assert len(list(saver.list(None, filter={"step": 1}))) == 1
            assert len(list(saver.list(None, filter={"nul": "a\0b"}))) == 1
        [(text,)] = run_sql(database, "SELECT CAST(metadata AS TEXT) FROM checkpoints")
        assert json.loads(text, parse_constant=no_constants) == found[-1]
    assert exact(found[0]) == exact(found[1])
    assert found[0]["nul"] == "ab"


def test_the_config_adds_to_metadata_as_with_the_official_saver(database):
    where = config()
    where["configurable"] |= {"user": "ann", "__private": 1, "client": object(), "run": UUID(int=1)}
    where["metadata"] = {"team": "a\0b", "step": 9, "tags": ["dropped"]}
    with SQLSaver(database) as saver, official_saver(database) as official:
        ours, theirs = (one.get_tuple(put(one, {}, where, {"step": 1})).metadata for one in (saver, official))
    assert ours.pop("run") == str(UUID(int=1))  # the official savers drop it
    assert ours == theirs == {"step": 1, "user": "ann", "team": "ab"}


@pytest.mark.parametrize("limit", ["1; DROP TABLE checkpoints", -1])
def test_a_limit_that_is_no_count_is_refused(limit, database):
    with SQLSaver(database) as saver:
        put(saver, {})
        with pytest.raises(InvalidInputError, match="limit"):
            list(saver.list(None, limit=limit))
        assert len(list(saver.list(None))) == 1


@pytest.mark.parametrize("limit", ["2", 2.0])
def test_a_limit_is_read_as_the_official_savers_read_it(limit, database):
    with SQLSaver(database) as saver, official_saver(database) as official:
        for _ in range(3):
            put(saver, {})
        assert len(list(saver.list(None, limit=limit))) == len(list(official.list(None, limit=limit))) == 2


@pytest.mark.parametrize("before", [{}, config(), {"checkpoint_id": "1"}, {"configurable": None}, "1"])
def test_a_before_that_names_no_checkpoint_is_refused(before):
    with SQLSaver(":memory:") as saver, pytest.raises(InvalidInputError, match="before"):
        list(saver.list(config(), before=before))


def test_a_dotted_key_finds_what_the_official_saver_finds(database):
    with SQLSaver(database) as saver, official_saver(database) as official:
        for user in {"id": 1, "team": {"name": "a"}}, {"id": 2}, "1":
            put(saver, {}, metadata={"user": user})
        for wanted in {"user.id": 1}, {"user.id": 1, "user.team.name": "a"}, {"user.id": 3}:
            assert list(saver.list(None, filter=wanted)) == list(official.list(None, filter=wanted))
