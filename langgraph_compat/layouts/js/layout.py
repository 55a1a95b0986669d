"""The JS layout, as `Layout` asks for it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from langgraph_compat.db.database import Database
from langgraph_compat.layouts.python.layout import PythonLayout
from langgraph_compat.wire.language import Language
from langgraph_compat.wire.records import LayoutName, Version

if TYPE_CHECKING:
    from langgraph_compat.layouts.js.reading import JsReader
    from langgraph_compat.layouts.python.writer import CheckpointWriter
    from langgraph_compat.serde.serializer import Serializer


class JsLayout(PythonLayout):
    """Its code is imported on first use, so that a saver in another layout loads none of it."""

    name: LayoutName = "js"
    language: Language = "js"

    def next_version(self, current: Version | None) -> Version:
        from langgraph_compat.layouts.js.checkpoints import next_number

        return next_number(current)

    def writer(self, db: Database, serializer: "Serializer", js: Callable[[], "JsReader"]) -> "CheckpointWriter":
        from langgraph_compat.layouts.js.writer import JsWriter

        return JsWriter(self, db, serializer, js())


LAYOUT = JsLayout()
