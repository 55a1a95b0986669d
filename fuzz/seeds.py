"""Valid inputs for each target to start from, made of what the official savers stored."""

import io
import tempfile
from pathlib import Path

from fixtures.python.tables import load_cell
from fuzz.targets import CHECKPOINT_TAGS, VALUE_TAGS
from langgraph_compat.archive.api import export_archive
from langgraph_compat.layouts.compact import compactor
from langgraph_compat.wire import compact, msgpack_codec, sqlite_document
from langgraph_compat.wire.records import Checkpoint, Serialized
from tests.support import run_sql
from tests.support.goldens import CURRENT, goldens, restore

RELEASES = (CURRENT, "langgraph-0.2.20")


def _last_checkpoints(kind):
    return [golden["rows"]["checkpoints"][-1] for release in RELEASES for golden in goldens(release, kind).values()]


def _checkpoints():
    stored = [Serialized(row["type"], load_cell(row["checkpoint"])) for row in _last_checkpoints("sqlite")]
    return [one for one in stored if isinstance(sqlite_document.split(one), Checkpoint)]


def _values():
    return sorted({held for one in _checkpoints() for held in sqlite_document.split(one).channel_values.values()})


def _tagged(tags, stored):
    return [bytes([tags.index(tag)]) + data for tag, data in stored if tag in tags]


def whole_checkpoint():
    return _tagged(
        CHECKPOINT_TAGS,
        [*_checkpoints(), *(sqlite_document.join_container(sqlite_document.split(one)) for one in _checkpoints())],
    )


def postgres_checkpoint():
    stowed = msgpack_codec.pack([{"pending_sends": [b"\0"]}, {"note": ["msgpack", b"\x01"]}])
    return [b"\1" + stowed, *(b"\0" + load_cell(row["checkpoint"]).encode() for row in _last_checkpoints("postgres"))]


def compact_read():
    seeds = []
    for held in _values():
        tree = compactor.build(held)
        head, pieces = tree.head, compactor.stored_pieces(tree, tree.ids)
        small = compact.write_head(compact.Small(held.tag, framed := compact.frame(held.data)))
        seeds += b"\0" + framed, b"\1" + small.data, b"\2" + compact.bundle(head, pieces).data
    return seeds


def archive():
    seeds = []
    for release in RELEASES:
        with tempfile.TemporaryDirectory() as folder:
            database = restore(release, str(Path(folder, "golden.db")))
            # One checkpoint of each thread keeps the inputs short. The others' writes stay, as loose ones.
            run_sql(
                database,
                "DELETE FROM checkpoints WHERE rowid NOT IN (SELECT max(rowid) FROM checkpoints GROUP BY thread_id)",
            )
            for name in goldens(release, "sqlite"):
                export_archive(database, stream := io.BytesIO(), thread_ids=[name])
                seeds.append(stream.getvalue())
    return seeds


SEEDS = {
    "value": lambda: _tagged(VALUE_TAGS, _values()),
    "whole_checkpoint": whole_checkpoint,
    "postgres_checkpoint": postgres_checkpoint,
    "compact_read": compact_read,
    "compact_write": lambda: [bytes([form]) + held.data for held in _values() for form in range(3)],
    "archive": archive,
}
