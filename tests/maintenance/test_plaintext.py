"""`stats` counts the threads that are not wholly encrypted."""

from fixtures.python.scenarios import encrypting
from langgraph_compat import SQLSaver
from tests.support import official_saver
from tests.support.graphs import delta_graph, prose, talk
from tests.support.savers import config, put


def test_one_value_in_the_clear_is_enough(kind, database, layout):
    plain = SQLSaver(database, layout=layout, require_encryption=False)
    with SQLSaver(database, layout=layout, serde=encrypting()) as saver, plain:
        talk(delta_graph(saver, 2), 2, "sealed")
        assert saver.stats().plaintext_threads == 0
        plain.put_writes(put(saver, {"n": 1}, config("a write")), [("n", 2)], "task")
        put(plain, {"n": 1}, config("a primitive"))
        put(plain, {"log": [prose(n) for n in range(9)]}, put(saver, {"n": 1}, config("a later value")))
        assert saver.stats().plaintext_threads == 3
        with official_saver(database, encrypting()) as official:
            # Its Postgres saver keeps primitives out of the cipher, and its SQLite saver keeps this metadata.
            put(official, {"name": "Ada"}, config("official"), {"writes": {"node": {"name": "Ada"}}})
        assert saver.stats().plaintext_threads == 4
