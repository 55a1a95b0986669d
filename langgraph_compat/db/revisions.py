"""Alembic's revisions rendered as SQL, so that any driver's connection can run them, or a person read them."""

import io
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from alembic import command
from alembic.config import Config

from langgraph_compat.backends.admin import ServerFeatures

if TYPE_CHECKING:
    from langgraph_compat.db.schema import SchemaState

# Alembic keeps the running migration in module globals.
_rendering = threading.Lock()


class _Statements(io.StringIO):
    """Alembic writes one statement, or one comment, per call."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def write(self, text: str) -> int:
        if not text.startswith("--"):
            self.found.append(text.strip().removesuffix(";"))
        return len(text)


def config() -> Config:
    package = Path(__file__).parent.parent
    # A wheel has the revisions inside the package; a checkout has them beside it.
    location = package / "_migrations" if (package / "_migrations").is_dir() else package.parent / "migrations"
    settings = Config()
    settings.set_main_option("script_location", str(location).replace("%", "%%"))
    return settings


def render(found: "SchemaState", features: ServerFeatures, start: str | None) -> list[str]:
    settings, output = config(), _Statements()
    settings.attributes.update(found=found, features=features, output=output, from_scratch=start is None)
    with _rendering:
        command.upgrade(settings, f"{start}:head" if start else "head", sql=True)
    return output.found
