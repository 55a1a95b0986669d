"""The names of `wire.plain` that the formats use."""

from langgraph_compat.wire.plain import message_fields, plain

__all__ = ["message_fields", "plain"]
