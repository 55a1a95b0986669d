"""Child processes forked from the test itself, so that they start warm and can run its closures."""

import multiprocessing
import os
import signal
import time
import traceback
from contextlib import ExitStack

import pytest

PATIENCE = 120
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork()")


class ChildError(Exception):
    pass


class Child:
    """Runs `work(parent)`. What it sends to `parent`, and then what it returns, comes out of `receive`."""

    def __init__(self, work):
        context = multiprocessing.get_context("fork")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=self._run, args=(work, far_end), daemon=True)
        self._process.start()
        far_end.close()
        self.send, self.pid = self._pipe.send, self._process.pid

    @staticmethod
    def _run(work, parent):
        try:
            parent.send(work(parent))
        except BaseException:
            parent.send(ChildError(traceback.format_exc()))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._pipe.close()

    def has_spoken(self):
        return self._pipe.poll()

    def receive(self):
        assert self._pipe.poll(PATIENCE), "the child process hangs"
        if isinstance(message := self._pipe.recv(), ChildError):
            raise message
        return message

    def kill(self):
        """SIGKILL. True if that is what ended the process."""
        self._process.kill()
        self._process.join()
        return self._process.exitcode == -signal.SIGKILL

    def freeze(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        os.kill(self._process.pid, signal.SIGCONT)


def in_processes(work, count):
    """The results of `work(number)` in `count` processes that start together."""

    def when_told(parent):
        return work(parent.recv())

    with ExitStack() as stack:
        children = [stack.enter_context(Child(when_told)) for _ in range(count)]
        for number, child in enumerate(children):
            child.send(number)
        return [child.receive() for child in children]


def wait_until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "the awaited condition never held"
        time.sleep(0.005)
