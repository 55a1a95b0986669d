"""Other runtimes' files as Python values, in and out of a database."""

import io
import json

import pytest

from langgraph_compat import SQLSaver, export_file, import_file
from tests.support import ROOT

DESCRIBED = ROOT / "fixtures" / "described"
# Each sample's name, with its format.
SAMPLES = {
    "rust-checkpoint": "rust",
    "rust-tuples": "rust",
    "ralph": "ralph",
    "codetether": "codetether",
    "agent-state": "agent-state",
}


@pytest.fixture(name="memory")
def memory_saver():
    with SQLSaver(":memory:") as saver:
        yield saver


def sample(name):
    return json.loads((DESCRIBED / f"{name}.json").read_text(encoding="utf-8"))


def imported(database, document, thread="t", **options):
    return import_file(database, io.BytesIO(json.dumps(document).encode()), thread_id=thread, **options)


def exported(database, format, thread="t", **options):
    """The document, and the notes as one text."""
    file = io.BytesIO()
    report = export_file(database, file, thread_id=thread, format=format, **options)
    return json.loads(file.getvalue()), "\n".join(report.notes)
