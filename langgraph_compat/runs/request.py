"""What a run asks for: its thread, and what to do if that is busy."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.serde.arguments import identifier
from langgraph_compat.wire.records import Metadata

OnBusy: TypeAlias = Literal["enqueue", "reject", "interrupt", "rollback", "allow"]
# The keys of `config["configurable"]` that are meant for the saver, and so are not stored as metadata.
OPTIONS = frozenset(["on_busy", "idempotency_key"])


def policy_named(name: Any) -> OnBusy:
    if name not in get_args(OnBusy):
        raise InvalidInputError(f"`on_busy` is {name!r}. Choose one of {', '.join(map(repr, get_args(OnBusy)))}.")
    return name  # type: ignore[no-any-return]


class Request(NamedTuple):
    thread_id: str
    # The checkpoint that the config names, if any.
    checkpoint_id: str | None
    policy: OnBusy
    max_wait: float
    key: str | None
    metadata: Metadata


def key_in(configurable: Mapping[str, Any]) -> str | None:
    """A digest, since the key may quote the request. A key that an unset variable has left empty is none."""
    if (key := configurable.get("idempotency_key")) in (None, ""):
        return None
    return sha256(identifier(key, "idempotency_key").encode()).hexdigest()[:32]
