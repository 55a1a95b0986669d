"""What the four classes with the official names share: they can be subclassed and patched as those are."""

import asyncio
import builtins
import copy
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any, ClassVar, NoReturn, Self

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.saver.drop_in_connector import DropInConnector
from langgraph_compat.saver.saver import SQLSaver
from langgraph_compat.storage.connections.runners import running_loop, sync_call_on_loop
from langgraph_compat.storage.link import Link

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
    _IS_POSTGRES: ClassVar[bool]
    _IS_ASYNC: ClassVar[bool] = False
    _UNHONOURED: ClassVar[dict[str, Unhonoured]] = {}

    conn: Any
    # Held while a single connection is in use.
    lock: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if own := {name: part for name, part in vars(cls).items() if isinstance(part, Unhonoured)}:
            cls._UNHONOURED = cls._UNHONOURED | own
        cls._refuse_unhonoured()
        if cls.__module__.startswith("langgraph_compat."):
            _stock.update(part for base in cls.__mro__ for part in vars(base).values() if inspect.isfunction(part))

    @classmethod
    def _refuse_unhonoured(cls) -> None:
        for name, part in cls._UNHONOURED.items():
            if inspect.getattr_static(cls, name) is not part:
                part.refuse()

    def __init__(self, conn: Any, **options: Any) -> None:
        self._refuse_unhonoured()
        self.conn = conn
        self.lock = asyncio.Lock() if self._IS_ASYNC else threading.Lock()
        self._connector = DropInConnector(self)
        super().__init__(self._connector, **options)  # type: ignore[arg-type]
        self._connector.start(self._store.options)

    def __copy__(self) -> Self:
        """The copy has its own `conn` and attributes, which its own `_cursor` must see."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._connector = self._connector.for_copy(twin)
        twin._store, twin._last_form = self._store.with_connector(twin._connector), None
        twin._bridge = copy.copy(self._bridge)
        twin._bridge._store = twin._store
        return twin

    def setup(self) -> None:
        """Create or migrate the tables now. On Postgres they go in the first schema of the search path."""
        self._store.call(self._setup)

    async def asetup(self) -> None:
        await self._store.acall(self._setup)

    def _setup(self) -> None:
        self._store.setup()

    def _overrides(self, name: str) -> bool:
        """Whether a subclass, or a patch of the class or the instance, has replaced a method of ours."""
        method = getattr(self, name)
        return getattr(method, "__func__", None) not in _stock or method.__self__ is not self

    def _link_through_override(self, write: bool) -> AbstractContextManager[Link] | None:
        """A link through the application's own `_cursor` or `cursor`, if it has one."""
        return None

    def _before_use(self) -> bool:
        """Called before each borrow. Returns whether `lock` is to be taken."""
        return True

    def _own_migrations(self) -> builtins.list[str] | None:
        return None


def _through_sync(name: str) -> Callable[..., Any]:
    stock = getattr(SQLSaver, f"a{name}")

    @wraps(stock)
    async def method(self: DropInSaver, *args: Any, **kwargs: Any) -> Any:
        if self._overrides(name) and not self._overrides(f"a{name}"):
            return await asyncio.to_thread(getattr(self, name), *args, **kwargs)
        return await stock(self, *args, **kwargs)

    return method


class SyncDropInSaver(DropInSaver):
    """Its async methods call a sync one that is overridden, so that no redaction or audit is skipped."""

    async def alist(self, config: Any, **options: Any) -> AsyncIterator[Any]:
        if self._overrides("list") and not self._overrides("alist"):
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
        if self._overrides(f"a{name}"):
            return self._wait_for(partial(getattr(self, f"a{name}"), *args, **kwargs))
        return stock(self, *args, **kwargs)

    return method


class AsyncDropInSaver(DropInSaver):
    """Its sync methods call an async one that is overridden, as the official ones do."""

    _IS_ASYNC = True

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        return self._connector.loop_runner.loop

    @loop.setter
    def loop(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if hasattr(self, "_connector"):
            self._connector.loop_runner.loop = loop

    def _wait_for(self, start: Callable[[], Any]) -> Any:
        async def run() -> Any:
            return await start()

        if (loop := self._connector.loop_runner.home(None)) is running_loop():
            raise sync_call_on_loop()
        return asyncio.run_coroutine_threadsafe(run(), loop).result()

    def list(self, config: Any, **options: Any) -> Iterator[Any]:
        if not self._overrides("alist"):
            yield from super().list(config, **options)
            return
        listed = aiter(self.alist(config, **({"filter": None, "before": None, "limit": None} | options)))
        while (found := self._wait_for(lambda: anext(listed, _END))) is not _END:
            yield found


for _name in _OPERATIONS:
    setattr(SyncDropInSaver, f"a{_name}", _through_sync(_name))
    setattr(AsyncDropInSaver, _name, _through_async(_name))
wraps(SQLSaver.alist)(SyncDropInSaver.alist)
wraps(SQLSaver.list)(AsyncDropInSaver.list)
