"""One graph's old and new names, also inside the values whose fields are state keys."""

from collections.abc import Callable, Mapping
from typing import Any

from langgraph_compat.layouts.js.naming import Naming
from langgraph_compat.layouts.js.stock.differences import CALL_WITH_STATE
from langgraph_compat.wire.language import Language
from langgraph_compat.wire.values import Ext

# Gives a dict its new keys. It is told the node if the dict is the argument of a Send.
Rekey = Callable[[dict[str, Any], str | None], dict[str, Any]]

_LIBRARIES = ("langchain", "langchain_core", "langgraph")


class RenamedGraph(Naming):
    """`nodes` and `keys` lead from old names to new ones."""

    def __init__(self, nodes: Mapping[str, str], keys: Mapping[str, str], language: Language, rekey: Rekey) -> None:
        if language == "js":
            nodes, keys = ({new: old for old, new in names.items()} for names in (nodes, keys))
        super().__init__(nodes, keys, language)
        self._rekey = rekey

    def state(self, state: Any, to: Language) -> Any:
        return self._renamed(state, None)

    def argument(self, node: str, argument: Any, to: Language) -> Any:
        return self._renamed(argument, node)

    def _renamed(self, value: Any, node: str | None) -> Any:
        """A dict, a dataclass or a model. The fields of a message, a document or a tool call are not state keys."""
        match value:
            case {"__type": kind, "state": state} if kind == CALL_WITH_STATE:
                return {**value, "state": self._renamed(state, node)}
            case {"lc": 1 | 2, "type": str()} | {"type": "tool_call", "name": _, "args": _}:
                return value
            case dict():
                return self._rekey(value, node)
            case Ext(payload=[str(module), name, dict(fields), *rest]) if module.partition(".")[0] not in _LIBRARIES:
                return Ext(value.code, [module, name, self._rekey(fields, node), *rest])
        return value
