"""The names of `wire.messages` that the formats use."""

from langgraph_compat.wire.messages import Message, ToolCall, fields_of, is_text, read, read_all

__all__ = ["Message", "ToolCall", "fields_of", "is_text", "read", "read_all"]
