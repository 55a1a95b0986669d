"""Savers on each kind of thing that a user can pass as the database."""

import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager, closing

import aiosqlite
import psycopg
from psycopg_pool import AsyncConnectionPool
from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from langgraph_compat import SQLSaver

RECONNECTING = ["url", "engine", "asyncpg engine", "async psycopg engine", "async pool"]
POSTGRES_FORMS = [*RECONNECTING, "connection", "async connection"]
SQLITE_FORMS = ["url", "engine", "async engine", "connection", "async connection"]
EVERY_FORM = [("postgres", form) for form in POSTGRES_FORMS] + [("sqlite", form) for form in SQLITE_FORMS]


def _engine(stack, url):
    stack.callback((engine := create_engine(url)).dispose)
    return engine


def _async_engine(stack, url):
    stack.push_async_callback((engine := create_async_engine(url)).dispose)
    return engine


async def _postgres_target(stack, form, url):
    parsed = make_url(url)
    match form:
        case "engine":
            return _engine(stack, parsed.set(drivername="postgresql+psycopg"))
        case "asyncpg engine":
            query = {"ssl" if name == "sslmode" else name: value for name, value in parsed.query.items()}
            return _async_engine(stack, parsed.set(drivername="postgresql+asyncpg", query=query))
        case "async psycopg engine":
            return _async_engine(stack, parsed.set(drivername="postgresql+psycopg"))
        case "async pool":
            return await stack.enter_async_context(AsyncConnectionPool(url, min_size=2, open=False))
        case "connection":
            return stack.enter_context(closing(psycopg.connect(url)))
        case "async connection":
            return await stack.enter_async_context(await psycopg.AsyncConnection.connect(url))


async def _sqlite_target(stack, form, path):
    match form:
        case "engine":
            return _engine(stack, f"sqlite:///{path}")
        case "async engine":
            return _async_engine(stack, f"sqlite+aiosqlite:///{path}")
        case "connection":
            return stack.enter_context(closing(sqlite3.connect(path, check_same_thread=False)))
        case "async connection":
            return await stack.enter_async_context(aiosqlite.connect(path))


@asynccontextmanager
async def saver_on(kind, form, database, **options):
    """Lent connections keep their driver's default, which is to open a transaction by themselves."""
    async with AsyncExitStack() as stack:
        make = _postgres_target if kind == "postgres" else _sqlite_target
        target = database if form == "url" else await make(stack, form, database)
        yield await stack.enter_async_context(SQLSaver(target, **options))
