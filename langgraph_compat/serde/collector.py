"""Fewer garbage collections while a large value is decoded.

Decoding a conversation makes thousands of containers and no garbage. Each collection on the way would only age them
towards a full one, which walks the application's whole heap.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# An odd number, to tell it from an application's own. Left in place by a fork or a race, it is still a sound setting.
RAISED = 50_021
SMALLEST_VALUE = 2**15


@contextmanager
def deferred() -> Iterator[None]:
    """Raises the first threshold. Unlike `gc.disable`, that cannot undo what another thread sets meanwhile."""
    before = gc.get_threshold()[0]
    if not 0 < before < RAISED:
        yield
        return
    gc.set_threshold(RAISED)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == RAISED:
            gc.set_threshold(before)
