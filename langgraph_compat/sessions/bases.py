"""Which save a state was made from, so that saving it cannot undo a later one.

One `Sessions` may serve many threads and tasks, and a caller may save a new dict. So a save's base is that of the load
which returned this very dict, else that of the thread's or task's last load, else what the `Sessions` saw last.
"""

import threading
from collections import OrderedDict
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

# How many loads a thread or task remembers, and how many sessions a `Sessions` does.
_LOADS, _SESSIONS = 64, 100_000


@dataclass(eq=False)
class Base:
    """Changed in place, so that a save in a child task or thread counts for the parent that loaded."""

    owner: "Bases"
    session_id: str
    # The session's latest checkpoint, or None if there was no session.
    checkpoint_id: str | None


class _State(dict[Any, Any]):
    """A dict that knows its base. Its copies and pickles are plain dicts."""

    base: Base

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


_loads: ContextVar[tuple[Base, ...]] = ContextVar("langgraph_compat_session_loads", default=())


class Bases:
    def __init__(self, database: object) -> None:
        self._database, self._lock = database, threading.Lock()
        # By session: the checkpoint last known to be the latest, and the one last sent, whose commit may be under way.
        self._last: OrderedDict[str, dict[str, str | None]] = OrderedDict()

    def of_caller(self, session_id: str, state: object = None) -> Base | None:
        if (
            isinstance(state, _State)
            and state.base.session_id == session_id
            and state.base.owner._database is self._database
        ):
            return state.base
        return next((b for b in reversed(_loads.get()) if b.owner is self and b.session_id == session_id), None)

    def allows(self, session_id: str, base: Base | None, latest: str | None) -> bool:
        """Ask while the session is locked. A caller that has seen nothing of it overwrites it."""
        if base is not None:
            return latest == base.checkpoint_id
        with self._lock:
            last = self._last.get(session_id, {})
            return "known" not in last or latest in last.values()

    def sent(self, session_id: str, checkpoint_id: str) -> None:
        self._remember(session_id, "sent", checkpoint_id)

    def loaded(self, session_id: str, checkpoint_id: str | None, state: dict[Any, Any] | None) -> dict[Any, Any] | None:
        self.changed(session_id, base := Base(self, session_id, checkpoint_id), checkpoint_id)
        if state is None:
            return None
        (marked := _State(state)).base = base
        return marked

    def changed(self, session_id: str, base: Base | None, checkpoint_id: str | None) -> None:
        """Call it in the caller's own context, as `loaded` too."""
        self._remember(session_id, "known", checkpoint_id)
        if base is not None:
            base.checkpoint_id = checkpoint_id
            _loads.set((*(other for other in _loads.get() if other is not base), base)[-_LOADS:])

    def _remember(self, session_id: str, how: str, checkpoint_id: str | None) -> None:
        with self._lock:
            self._last[session_id] = self._last.pop(session_id, {}) | {how: checkpoint_id}
            if len(self._last) > _SESSIONS:
                self._last.popitem(last=False)
