"""Threads whose pieces are under several keys."""

import json

from fixtures.compact.key_rings import FOLDER
from fixtures.python.tables import load_rows
from langgraph_compat import SQLSaver
from tests.support import connect
from tests.support.savers import config


def restore_mixed_keys(database, kind):
    with SQLSaver(database) as saver:
        saver.setup()
    with connect(database) as connection:
        for table, rows in json.loads((FOLDER / f"mixed-keys-{kind}.json").read_text()).items():
            load_rows(connection, table, rows)


def pages_of(saver, name):
    return [found.checkpoint["channel_values"]["pages"] for found in saver.list(config(name))][::-1]
