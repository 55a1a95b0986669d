import itertools
import queue
import threading

import pytest

from langgraph_compat.ui import tally
from langgraph_compat.ui.tally import Tally


def test_a_slow_count_holds_up_nobody_and_runs_once(monkeypatch):
    monkeypatch.setattr(tally, "_CHEAP", 0)
    monkeypatch.setattr(tally, "_KEEP_FACTOR", 10**9)
    may_finish, numbers = threading.Event(), itertools.count()
    figure = Tally(lambda: may_finish.wait() and next(numbers))
    assert [figure.get(timeout=0) for _ in range(3)] == [None] * 3
    may_finish.set()
    assert [figure.get(timeout=60).value for _ in range(3)] == [0] * 3


def test_a_cheap_count_is_fresh_and_an_error_passes(monkeypatch):
    monkeypatch.setattr(tally, "_CHEAP", 60)
    divisors = iter([1, 0, 2])
    figure = Tally(lambda: 6 // next(divisors))
    assert figure.get(timeout=60).value == 6
    with pytest.raises(ZeroDivisionError):
        figure.get(timeout=60)
    assert figure.get(timeout=60).value == 3


@pytest.mark.parametrize("fails", [False, True])
def test_a_count_that_ends_after_the_page_stopped_waiting(monkeypatch, fails):
    monkeypatch.setattr(tally, "_CHEAP", 60)
    divisors = queue.SimpleQueue()
    figure = Tally(lambda: 6 // divisors.get())
    divisors.put(1)
    assert figure.get(timeout=60)[::2] == (6, True)
    assert figure.get(timeout=0)[::2] == (6, False)
    divisors.put(0 if fails else 2)
    figure._scan.result(60)
    if fails:
        with pytest.raises(ZeroDivisionError):
            figure.get(timeout=0)
        assert figure.get(timeout=0) is None
    else:
        assert figure.get(timeout=0)[::2] == (3, False)
    divisors.put(3)
    assert figure.get(timeout=60).value == 2
