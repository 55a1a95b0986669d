"""Archives for tests to read."""

import io
import json

import jsonschema

from langgraph_compat import export_archive
from tests.support import ROOT

FOLDER = ROOT / "fixtures" / "archive"
GOLDENS = {path.stem: path for path in sorted((FOLDER / "version-1").iterdir())}
SCHEMA = json.loads((ROOT / "docs" / "archive-1.schema.json").read_text())
LINE, DATA = (jsonschema.Draft202012Validator(s) for s in (SCHEMA, {"$defs": SCHEMA["$defs"], "$ref": "#/$defs/data"}))


def exported(database, **options):
    export_archive(database, stream := io.BytesIO(), **options)
    return stream.getvalue()
