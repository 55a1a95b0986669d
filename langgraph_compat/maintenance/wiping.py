"""Ridding a database's files of the bytes that an erasure, a redaction or a change of key replaced."""

import sys
from functools import partial

from langgraph_compat.backends.admin import Stage
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.errors import DatabaseError, RefusedError
from langgraph_compat.maintenance import batches, sizes


def check_outside_transaction(conn: Connection) -> None:
    if conn.in_callers_transaction and not conn.admin.left_in_files:
        raise RefusedError(
            "The connection is inside a transaction, where the file cannot be rid of removed text. Nothing was "
            "changed. Commit or roll back first."
        )


def _run_stage(stage: Stage, pacer: batches.Pacer, conn: Connection) -> bool:
    return stage(conn, pacer.budget)


def wipe(db: Database, done: str, *, rewrite: bool = True) -> None:
    """`done` opens the error's message."""
    pacer, budget = batches.Pacer(db), sys.maxsize if rewrite else batches.MOST_BYTES
    for stage in db.read(lambda conn: conn.admin.wiping(budget)):
        while not pacer.write(partial(_run_stage, stage, pacer), atomic=False):
            pass
    if not sizes.empty_log(db, pacer):
        raise DatabaseError(
            f"{done}, but a reader has had {db.connector.description} in one transaction for too long, and its files "
            "still hold their earlier values. Once that reader is done, run `prune --reclaim` (reclaim_space)."
        )
