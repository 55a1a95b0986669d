"""Schemas, roles and values for tests of tenants."""

import uuid
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import quote

from tests.support.graphs import prose
from tests.support.official import run_sql

# Whose request this is, as a web framework's middleware would note it.
tenant = ContextVar("tenant", default="a")


@contextmanager
def as_tenant(name):
    token = tenant.set(name)
    try:
        yield
    finally:
        tenant.reset(token)


def with_path(url, path):
    return f"{url}{'&' if '?' in url else '?'}options={quote(f'-csearch_path={path}')}"


def create_schemas(url, *names):
    run_sql(url, "".join(f"CREATE SCHEMA {name};" for name in names or "ab"))


def document(owner):
    """Large enough for pieces, and mostly the same for every tenant, so that their pieces have the same names."""
    return {"owner": owner, "log": [prose(number, 60) for number in range(40)] + [owner]}


def count(url, table):
    return run_sql(url, f"SELECT count(*) FROM {table}")[0][0]


@contextmanager
def role(url):
    name = f"role_{uuid.uuid4().hex[:12]}"
    run_sql(url, f"CREATE ROLE {name} LOGIN")  # Citus logs in to its workers as the role
    try:
        yield name
    finally:
        run_sql(url, f"DROP OWNED BY {name}; DROP ROLE {name}")
