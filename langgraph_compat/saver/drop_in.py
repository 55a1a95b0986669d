"""What the four classes with the official names share: they can be subclassed and patched as those are."""

import asyncio
import builtins
import copy
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial, wraps
from types import MethodType
from typing import Any, ClassVar, NoReturn, Self, TypeVar

from langgraph_compat._util import LRUCache
from langgraph_compat.backends.base import Backend
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.connector import Connector, Options, despite_interruptions
from langgraph_compat.db.lent import LentConnector
from langgraph_compat.db.runners import (
    Entered,
    LoopRunner,
    Runner,
    ThreadRunner,
    running_loop,
    sync_call_on_loop,
    wait_for,
)
from langgraph_compat.db.tables import LAST_OFFICIAL_MIGRATION
from langgraph_compat.db.targets import connector_for
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.runs import pregel
from langgraph_compat.saver.core import SaverCore
from langgraph_compat.saver.saver import SQLSaver

T = TypeVar("T")

# `conn` can be a property that gives each request another connection.
_CONNECTIONS_REMEMBERED = 32
_UNLOCKED = nullcontext()


class _Unknown(Connector):
    """For a `conn` that only the application's own `_cursor` knows how to use."""

    is_lent = True

    def __init__(self, backend: type[Backend], error: InvalidInputError) -> None:
        self.backend, self._message = backend, str(error)
        self.description = f"the {backend.title} connection"

    def borrow(self, write: bool) -> AbstractContextManager[Connection]:
        raise InvalidInputError(self._message)


class DropInConnector(Connector):
    is_drop_in = follows_search_path = is_one_connection = True

    def __init__(self, saver: Any) -> None:
        self._saver = saver
        self._options = Options()
        self.lock_owner: int | None = None
        self._known = LRUCache[int, tuple[Any, Connector]](_CONNECTIONS_REMEMBERED)
        self._last: tuple[Any, Connector] | None = None
        self.loop_runner = LoopRunner()
        self._thread_runner = ThreadRunner(1)
        self.backend = self.target.backend

    def start(self, options: Options) -> None:
        self._options, self._thread_runner = options, ThreadRunner(options.pool_size)
        self._known, self._last = LRUCache(_CONNECTIONS_REMEMBERED), None
        is_usable = not isinstance(target := self.target, _Unknown)
        if not (is_usable or self._saver.conn is None or self._saver._compat_borrow_through_override(False)):
            target.borrow(False)

    def for_copy(self, saver: Any) -> "DropInConnector":
        twin = copy.copy(self)
        twin._saver = saver
        return twin

    @property
    def target(self) -> Connector:
        conn, last = self._saver.conn, self._last
        if last is None or last[0] is not conn:
            if (last := self._known.get(id(conn))) is None:
                try:
                    last = conn, connector_for(conn, self._options)
                except InvalidInputError as error:
                    last = conn, _Unknown(self._saver._BACKEND, error)
                self._known.set(id(conn), last)
            self._last = last
        return last[1]

    @property
    def runner(self) -> Runner:  # type: ignore[override]
        target = self.target
        if type(target) is _Unknown:
            return self.loop_runner if self._saver._IS_ASYNC else self._thread_runner
        # One loop for every connection that the saver is given, as `saver.loop` says.
        return self.loop_runner if type(target.runner) is LoopRunner else target.runner

    description = property(lambda self: self.target.description)
    reconnects = property(lambda self: self.target.reconnects)
    fails_over = property(lambda self: self.target.fails_over)
    is_lent = property(lambda self: self.target.is_lent)
    pooled_connections = property(lambda self: self.target.pooled_connections)
    secrets = property(lambda self: self.target.secrets)

    @property
    def has_own_migrations(self) -> bool:
        return self._saver._compat_own_migrations() is not None

    @property
    def last_official_migration(self) -> int:
        return max(LAST_OFFICIAL_MIGRATION, len(self._saver._compat_own_migrations() or ()) - 1)

    def borrow(self, write: bool) -> AbstractContextManager[Connection]:
        takes_lock = self._saver._compat_before_use()
        override: AbstractContextManager[Connection] | None = self._saver._compat_borrow_through_override(write)
        return override or self.borrow_stock(write, takes_lock)

    @contextmanager
    def borrow_stock(self, write: bool, takes_lock: bool = True) -> Iterator[Connection]:
        target = self.target
        with self._locked(target) if takes_lock else _UNLOCKED, target.borrow(write) as conn:
            yield conn

    def run(self, operation: Callable[[Connection], T], *, write: bool, brief: bool = False) -> T:
        takes_lock, target = self._saver._compat_before_use(), self.target
        if self._saver._compat_borrow_through_override(write):
            return despite_interruptions(lambda: Connector.run(self, operation, write=write))
        with self._locked(target) if takes_lock else _UNLOCKED:
            return target.run(operation, write=write, brief=brief)

    def _locked(self, target: Connector) -> AbstractContextManager[Any]:
        """A pool needs no lock, so its calls run in parallel."""
        if not isinstance(target, LentConnector):
            return _UNLOCKED
        target.check_process()
        lock = self._saver.lock
        if not hasattr(lock, "__aenter__"):
            return self.holding(lock) if isinstance(target.runner, ThreadRunner) else _UNLOCKED
        if isinstance(target.runner, ThreadRunner):
            return _UNLOCKED
        if getattr(lock, "_loop", None) not in (None, running_loop()) and not lock.locked():
            lock = self._saver.lock = asyncio.Lock()  # the old one is tied to an earlier loop
        return Entered(lock)

    def holding(self, lock: Any) -> AbstractContextManager[None]:
        # A progress callback of a copy may call the saver.
        return _UNLOCKED if self.lock_owner == threading.get_ident() else self._holding(lock)

    @contextmanager
    def _holding(self, lock: Any) -> Iterator[None]:
        with lock:
            try:
                self.lock_owner = threading.get_ident()
                yield
            finally:
                self.lock_owner = None

    def close(self) -> None:
        self.target.close()

    async def aclose(self) -> None:
        await self.target.aclose()


# Each has an async twin, whose name starts with "a".
_OPERATIONS = (
    "get_tuple",
    "put",
    "put_writes",
    "delete_thread",
    "prune",
    "copy_thread",
    "delete_for_runs",
    "get_delta_channel_history",
    "get_transcript",
)
_END: Any = object()
_starting = threading.RLock()
_stock: set[Callable[..., Any]] = set()


class _NoSuchHookError(InvalidInputError, AttributeError):
    pass


class Unhonoured:
    """A part of an official saver's own SQL. Ours is different, so an override would be silently without effect."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def refuse(self) -> NoReturn:
        raise _NoSuchHookError(
            f"`{self._name}` belongs to the official saver's SQL, which langgraph-compat does not run, so it can be "
            "neither used nor overridden. Override `_cursor` or a public method, or pass `serde=` or `schema=`."
        )

    def __get__(self, instance: object, owner: type) -> NoReturn:
        self.refuse()

    def __set__(self, instance: object, value: object) -> None:
        self.refuse()


class DropInSaver(SQLSaver):
    _BACKEND: ClassVar[type[Backend]]
    _IS_ASYNC: ClassVar[bool] = False
    _UNHONOURED: ClassVar[dict[str, Unhonoured]] = {}

    conn: Any
    # Held while a single connection is in use.
    lock: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if own := {name: part for name, part in vars(cls).items() if isinstance(part, Unhonoured)}:
            cls._UNHONOURED = cls._UNHONOURED | own
        cls._compat_refuse_unhonoured()
        if cls.__module__.startswith("langgraph_compat."):
            _stock.update(part for base in cls.__mro__ for part in vars(base).values() if inspect.isfunction(part))
        else:
            pregel.install(required=False)  # a subclass need not call our constructor before its first run

    @classmethod
    def _compat_refuse_unhonoured(cls) -> None:
        for name, part in cls._UNHONOURED.items():
            if inspect.getattr_static(cls, name) is not part:
                part.refuse()

    def __init__(self, conn: Any, **options: Any) -> None:
        self.conn = conn
        self.lock = asyncio.Lock() if self._IS_ASYNC else threading.Lock()
        self._compat_start(**options)

    def _compat_start(self, **options: Any) -> None:
        self._compat_refuse_unhonoured()
        self._compat_connector = DropInConnector(self)
        super().__init__(self._compat_connector, **options)  # type: ignore[arg-type]
        self._compat_connector.start(self._compat.db.options)

    def _compat_start_late(self) -> Self:
        """For a subclass that sets the official attributes itself, and does not call our constructor."""
        with _starting:
            if "_compat_core" not in vars(self):
                if not hasattr(self, "conn"):
                    raise InvalidInputError(f"This {type(self).__name__} has no `conn`. Call `super().__init__(conn)`.")
                if not hasattr(self, "lock"):
                    self.lock = asyncio.Lock() if self._IS_ASYNC else threading.Lock()
                loop = vars(self).pop("_compat_loop", None)
                self._compat_start(serde=self.serde)
                self._compat_connector.loop_runner.loop = loop or running_loop()
        return self

    @cached_property
    def _compat_core(self) -> SaverCore:  # type: ignore[override]
        return self._compat_start_late()._compat_core

    @cached_property
    def _compat_connector(self) -> DropInConnector:
        return self._compat_start_late()._compat_connector

    def __copy__(self) -> Self:
        """The copy has its own `conn` and attributes, which its own `_cursor` must see."""
        twin = object.__new__(type(self._compat_start_late()))
        vars(twin).update(vars(self))
        twin._compat_connector = self._compat_connector.for_copy(twin)
        twin._compat_core = self._compat.copied(self._compat.db.with_connector(twin._compat_connector), self.serde)
        return twin

    def setup(self) -> None:
        """Create or migrate the tables now. On Postgres they go in the first schema of the search path."""
        self._compat.db.call(self._compat_setup)

    async def asetup(self) -> None:
        await self._compat.db.acall(self._compat_setup)

    def _compat_setup(self) -> None:
        self._compat.setup()

    def _compat_overrides(self, name: str) -> bool:
        """Whether a subclass, or a patch of the class or the instance, has replaced a method of ours."""
        method = getattr(self, name)
        # By exact type, since a wrapt proxy passes on the `__func__` of what it wraps.
        return type(method) is not MethodType or method.__func__ not in _stock or method.__self__ is not self

    def _compat_borrow_through_override(self, write: bool) -> AbstractContextManager[Connection] | None:
        """A connection through the application's own `_cursor` or `cursor`, if it has one."""
        return None

    def _compat_before_use(self) -> bool:
        """Called before each borrow. Returns whether `lock` is to be taken."""
        return True

    def _compat_own_migrations(self) -> builtins.list[str] | None:
        return None


def _through_sync(name: str) -> Callable[..., Any]:
    stock = getattr(SQLSaver, f"a{name}")

    @wraps(stock)
    async def method(self: "SyncDropInSaver", *args: Any, **kwargs: Any) -> Any:
        if self._compat_overrides(name) and not self._compat_overrides(f"a{name}"):
            return await asyncio.to_thread(getattr(self, name), *args, **kwargs)
        return await getattr(super(SyncDropInSaver, self), f"a{name}")(*args, **kwargs)

    return method


class SyncDropInSaver(DropInSaver):
    """Its async methods call a sync one that is overridden, so that no redaction or audit is skipped."""

    async def alist(self, config: Any, **options: Any) -> AsyncIterator[Any]:
        if self._compat_overrides("list") and not self._compat_overrides("alist"):
            listed = await asyncio.to_thread(lambda: iter(self.list(config, **options)))
            while (found := await asyncio.to_thread(next, listed, _END)) is not _END:
                yield found
        else:
            async for found in super().alist(config, **options):
                yield found


def _through_async(name: str) -> Callable[..., Any]:
    stock = getattr(SQLSaver, name)

    @wraps(stock)
    def method(self: "AsyncDropInSaver", *args: Any, **kwargs: Any) -> Any:
        if self._compat_overrides(f"a{name}"):
            return self._compat_wait_for(partial(getattr(self, f"a{name}"), *args, **kwargs))
        if name == "get_tuple" and (loop := running_loop()) is not None and loop is self.loop:
            # The run's writes would wait, in another thread, for the loop that it blocks.
            is_overridden = self._compat_overrides("aput") or self._compat_overrides("aput_writes")
            if is_overridden:
                raise sync_call_on_loop()
        return getattr(super(AsyncDropInSaver, self), name)(*args, **kwargs)

    return method


class AsyncDropInSaver(DropInSaver):
    """Its sync methods call an async one that is overridden, as the official ones do."""

    _IS_ASYNC = True

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        return self._compat_connector.loop_runner.loop

    @loop.setter
    def loop(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if "_compat_connector" in vars(self):
            self._compat_connector.loop_runner.loop = loop
        else:
            self._compat_loop = loop

    def _compat_wait_for(self, start: Callable[[], Any]) -> Any:
        async def run() -> Any:
            return await start()

        if (loop := self._compat_connector.loop_runner.home(None)) is running_loop():
            raise sync_call_on_loop()
        return wait_for(run, loop)

    def list(self, config: Any, **options: Any) -> Iterator[Any]:
        if not self._compat_overrides("alist"):
            yield from super().list(config, **options)
            return
        listed = aiter(self.alist(config, **({"filter": None, "before": None, "limit": None} | options)))
        while (found := self._compat_wait_for(lambda: anext(listed, _END))) is not _END:
            yield found


for _name in _OPERATIONS:
    setattr(SyncDropInSaver, f"a{_name}", _through_sync(_name))
    setattr(AsyncDropInSaver, _name, _through_async(_name))
wraps(SQLSaver.alist)(SyncDropInSaver.alist)
wraps(SQLSaver.list)(AsyncDropInSaver.list)
