"""What makes a thread a session: a versioned mark in each checkpoint's metadata, and a list of its keys."""

from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from langgraph_compat.errors import DamagedDataError, RefusedError
from langgraph_compat.wire.postgres_document import survives_jsonb
from langgraph_compat.wire.records import Metadata

VERSION = 1
MARK = "compat_session"
# The mark of a thread that was imported from another runtime's file.
IMPORT_MARK = "compat_import"
# A checkpoint field: the state's keys, spelled and in order. Postgres keeps no order of its own.
KEYS = "compat_session_keys"
PENDING = "__session_pending__"
# Where pending results wait for a session's first save.
UNSAVED_ID = "00000000-0000-6000-8000-000000000000"

LITERAL, SERIALIZED, _HASHED = "compat-key:", "compat-key-object:", "compat-key-hash:"
# LangGraph and this library give a meaning to channels that start with these.
_RESERVED = ("__", "branch:", "join:", "start:", "compat-")
# A channel's name is part of an index entry, whose size Postgres limits.
_LONGEST_CHANNEL = 200


def is_plain_key(key: Any) -> bool:
    return type(key) is str and key != "" and survives_jsonb(key) and not key.startswith(_RESERVED)


def spell_text(key: str) -> str:
    return key if is_plain_key(key) else LITERAL + ascii(key)


def channel_of(spelling: str) -> str:
    return spelling if len(spelling) <= _LONGEST_CHANNEL else _HASHED + sha256(spelling.encode()).hexdigest()


def timestamp(unix_seconds: float) -> str:
    """Of fixed width, so that databases can sort it as text."""
    return datetime.fromtimestamp(unix_seconds, UTC).isoformat(timespec="microseconds")


def new_mark(created_at: str, updated_at: str, given: Metadata, derived: Metadata) -> Metadata:
    return {"version": VERSION, "created_at": created_at, "updated_at": updated_at, "given": given, "derived": derived}


def mark_in(metadata: Metadata, thread_id: str) -> Metadata | None:
    """The session mark in a checkpoint's metadata. None if a graph wrote the checkpoint."""
    match metadata.get(MARK):
        case None:
            return None
        case {"version": version} if version != VERSION:
            raise RefusedError(
                f"Session {thread_id!r} is stored in version {version!r} of the session format, and this release "
                f"reads version {VERSION}. Upgrade langgraph-compat."
            )
        case {"version": _, "created_at": str(), "updated_at": str(), "given": dict(), "derived": dict()} as mark:
            return dict(mark)
    raise DamagedDataError(f"The metadata of session {thread_id!r} is incomplete. Restore it from a backup.")
