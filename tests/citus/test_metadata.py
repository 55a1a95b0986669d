"""A thread's own metadata, title and pin, on distributed tables."""

# ruff: noqa: F401
from contextlib import ExitStack
from datetime import timedelta
from itertools import cycle

import pytest

from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError
from tests.support import run_sql
from tests.support.savers import LAYOUTS
from tests.support.workload import EVERY_LAYOUT
from tests.thread.test_metadata import (
    ADA,
    BOB,
    REVIEWER,
    approved,
    found,
    own,
    say,
    test_a_copy_can_end_at_an_earlier_checkpoint,
    test_a_copy_is_whoever_is_named_or_first_runs_it,
    test_a_title_is_as_private_as_the_messages_through_every_move,
    test_an_erasure_is_told_what_to_do_with_others_threads,
    test_an_id_is_found_however_it_was_spelled,
    test_pinned_threads_come_first_on_every_page,
    test_the_commands_follow_the_same_rule,
)


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_every_node_knows_a_threads_owner_title_and_pin(cluster, entrances, layout):
    names = [*"abcdef"]
    assert len({cluster.node_of(entrances[0], name)[1] for name in names}) > 1
    with ExitStack() as stack:
        savers = [stack.enter_context(SQLSaver(url, layout=layout)) for url in entrances]
        say(savers[0], "bob's", BOB)
        for name, saver in zip(names, cycle(savers)):
            approved(saver, name)
        for name, saver in zip("abc", savers[::-1], strict=True):
            saver.update_thread(name, title=name.upper(), metadata={"desk": None, "folder": "work"}, pinned=True)
        for saver in savers:
            assert own(saver, "b") == ("B", ADA | {"folder": "work"}, True)
            assert own(saver, "e") == ("refund", ADA | {"desk": 3}, False)
            assert found(saver, ADA, order="recent") == [*"cbafed"]
            counts = [saver.count_threads(metadata=one) for one in (None, ADA, REVIEWER, {"desk": 3})]
            assert counts == [7, 6, 0, 3]
            with pytest.raises(RefusedError, match='others="keep"'):
                saver.erase_threads(metadata=REVIEWER)
            saver.prune(names)
        assert savers[1].apply_retention(idle_for=timedelta(), metadata=ADA).thread_ids == [*"def"]
        assert savers[2].erase_threads(metadata=ADA) == [*"abc"]
        assert found(savers[0]) == ["bob's"]
    assert run_sql(entrances[0], "SELECT thread_id FROM compat_runs") == [("bob's",)]
