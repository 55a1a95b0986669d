"""OpenTelemetry spans and metrics for the saver's operations.

Nothing here imports OpenTelemetry before the application has set a provider. No stored value is ever recorded, and
no error's message, which could quote one. Providers, processors and samplers are the application's code, of any
release, so each call into OpenTelemetry is under `_failure_logged`.
"""

import inspect
import logging
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, aclosing, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, TypeVar
from uuid import UUID

from langgraph_compat.db import driver_errors, telemetry
from langgraph_compat.db.database import Database

C = TypeVar("C", bound=type)
logger = logging.getLogger("langgraph_compat")

_SCOPE = "langgraph_compat"
_SECONDS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10)
# They do no I/O, or trace themselves.
_UNTRACED = ("get_next_version", "lock_thread", "alock_thread", "close", "aclose")
_END: Any = object()


def _is_on() -> bool:
    """The public way to ask reads the environment each time. If these names go, the answer is a harmless yes."""
    traces, metrics = sys.modules.get("opentelemetry.trace"), sys.modules.get("opentelemetry.metrics._internal")
    return (traces is not None and getattr(traces, "_TRACER_PROVIDER", True) is not None) or (
        metrics is not None and getattr(metrics, "_METER_PROVIDER", True) is not None
    )


@cache
def _warn_once(what: str, error_name: str) -> None:
    logger.warning("OpenTelemetry raised %s while the saver was %s. The saver's calls go on.", error_name, what)


@contextmanager
def _failure_logged(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _warn_once(what, type(error).__name__)


@dataclass
class _Instruments:
    """An instrument is None if its provider failed to make it."""

    tracer: Any = None
    duration: Any = None
    wait: Any = None
    written: Any = None


def _seconds_histogram(meter: Any, name: str, description: str) -> Any:
    try:
        return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS)
    except TypeError:  # OpenTelemetry takes advice on buckets only from 1.30
        return meter.create_histogram(name, "s", description)


@cache
def _instruments() -> _Instruments:
    """Each follows a provider that is set later."""
    made = _Instruments()
    with _failure_logged("getting a tracer"):
        from opentelemetry import trace

        made.tracer = trace.get_tracer(_SCOPE)
    with _failure_logged("creating its metrics"):
        from opentelemetry import metrics

        meter = metrics.get_meter(_SCOPE)
        made.duration = _seconds_histogram(
            meter, "db.client.operation.duration", "Duration of database client operations."
        )
        made.wait = _seconds_histogram(
            meter, "db.client.connection.wait_time", "The time it took to obtain an open connection from the pool."
        )
        made.written = meter.create_counter(
            "langgraph_compat.bytes_written", "By", "Bytes sent to the database to be stored."
        )
    return made


def _ids(given: Any) -> dict[str, str]:
    """From an operation's first argument, which nothing has checked yet."""
    where = given.get("configurable") if isinstance(given, Mapping) else {"thread_id": given}
    names = ("thread_id", "checkpoint_ns", "checkpoint_id") if isinstance(where, Mapping) else ()
    found = {name: where.get(name) for name in names}  # type: ignore[union-attr]
    return {f"langgraph.{name}": str(id_) for name, id_ in found.items() if id_ and isinstance(id_, str | int | UUID)}


class _Operation:
    """A listing runs in several steps, between which the caller's own work is neither timed nor under its span."""

    def __init__(self, db: Database, name: str, subject: Any) -> None:
        location = db.connector.target.location
        known = {"db.namespace": location.database, "server.address": location.host, "server.port": location.port}
        self._labels: dict[str, Any] = {"db.system.name": db.backend.name, "db.operation.name": name}
        self._labels |= {key: value for key, value in known.items() if value}
        self._pool = "/".join(str(part) for part in (location.host, location.port, location.database) if part)
        self._usage, self._seconds = telemetry.Usage(), 0.0
        self._span: Any = None
        if (tracer := _instruments().tracer) is not None:
            with _failure_logged("starting a span"):
                from opentelemetry.trace import SpanKind

                self._span = tracer.start_span(
                    f"{name} {location.database}" if location.database else name,
                    kind=SpanKind.CLIENT,
                    attributes=self._labels | _ids(subject),
                )

    @contextmanager
    def step(self) -> Iterator[None]:
        started, token, current = time.perf_counter(), telemetry.usage.set(self._usage), ExitStack()
        try:
            if self._span is not None:
                with _failure_logged("entering a span"):
                    from opentelemetry.trace import use_span

                    current.enter_context(use_span(self._span))
            yield
        except Exception as error:
            self._labels["error.type"] = f"{type(error).__module__}.{type(error).__qualname__}"
            if code := driver_errors.code(error.__cause__):
                self._labels["db.response.status_code"] = code
            raise
        finally:
            with _failure_logged("leaving a span"):
                current.close()  # `use_span` is not shown the call's error, whose message it would record
            telemetry.usage.reset(token)
            self._seconds += time.perf_counter() - started

    def close(self) -> None:
        usage, instruments = self._usage, _instruments()
        counts = {
            "langgraph_compat.bytes_read": usage.bytes_read,
            "langgraph_compat.bytes_written": usage.bytes_written,
            "langgraph_compat.retries": usage.retries,
        }
        if self._span is not None:
            with _failure_logged("ending a span"):
                from opentelemetry.trace import Status, StatusCode

                self._span.set_attributes(self._labels | counts)
                if "error.type" in self._labels:
                    self._span.set_status(Status(StatusCode.ERROR))
                self._span.end()
        if instruments.written is not None:  # the last one that is made
            with _failure_logged("recording a metric"):
                instruments.duration.record(self._seconds, self._labels)
                if usage.bytes_written:
                    instruments.written.add(usage.bytes_written, self._labels)
                for wait in usage.waits:
                    instruments.wait.record(wait, {"db.client.connection.pool.name": self._pool or _SCOPE})


@contextmanager
def _whole(db: Database, name: str, subject: Any) -> Iterator[None]:
    with closing(_Operation(db, name, subject)) as operation, operation.step():
        yield


def span(db: Database, name: str, thread_id: str) -> AbstractContextManager[None]:
    return _whole(db, name, thread_id) if _is_on() else nullcontext()


def _traced(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    first = next(iter(list(inspect.signature(method).parameters)[1:]), "")

    def about(saver: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Database, str, Any]:
        names_thread = first == "config" or first.endswith("thread_id")
        return saver._compat.db, name, (args[0] if args else kwargs.get(first)) if names_thread else None

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_on():
            return method(self, *args, **kwargs)
        with _whole(*about(self, args, kwargs)):
            return method(self, *args, **kwargs)

    async def acall(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_on():
            return await method(self, *args, **kwargs)
        with _whole(*about(self, args, kwargs)):
            return await method(self, *args, **kwargs)

    def iterate(self: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        items = method(self, *args, **kwargs)
        if not _is_on():
            yield from items
            return
        with closing(_Operation(*about(self, args, kwargs))) as operation, closing(items):
            while True:
                with operation.step():
                    if (item := next(items, _END)) is _END:
                        return
                yield item

    async def aiterate(self: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        operation = _Operation(*about(self, args, kwargs)) if _is_on() else None
        with closing(operation) if operation else nullcontext():
            async with aclosing(method(self, *args, **kwargs)) as items:
                while True:
                    with operation.step() if operation else nullcontext():
                        if (item := await anext(items, _END)) is _END:
                            return
                    yield item

    if inspect.isasyncgenfunction(method):
        return wraps(method)(aiterate)
    if inspect.isgeneratorfunction(method):
        return wraps(method)(iterate)
    return wraps(method)(acall if inspect.iscoroutinefunction(method) else call)


def traced(saver: C) -> C:
    """Make a span of each public method that this package gives the class. An async one has its sync twin's name."""
    for name, method in inspect.getmembers(saver, inspect.isfunction):
        if method.__module__.startswith(f"{_SCOPE}.") and not name.startswith("_") and name not in _UNTRACED:
            is_async = inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
            setattr(saver, name, _traced(name.removeprefix("a") if is_async else name, method))
    return saver
