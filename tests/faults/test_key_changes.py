"""A change of key, or background retention, loses nothing to a kill or to a racing writer."""

import time
from datetime import timedelta

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_compat import Retention, SQLSaver, copy_threads
from langgraph_compat.maintenance import automatic
from tests.faults import rounds
from tests.support.processes import Child, needs_fork, wait_until
from tests.support.workload import ENTRIES_PER_TURN, assert_whole, build, stored_length, take_turn

pytestmark = [needs_fork, pytest.mark.parametrize("layout", ["python", "compact"])]
OLD, NEW = (EncryptedSerializer.from_pycryptodome_aes(key=letter * 32) for letter in (b"o", b"n"))


class Both:
    """What an application runs with during the change: it writes with the new key, and reads with either."""

    def encrypt(self, plaintext):
        return NEW.cipher.encrypt(plaintext)

    def decrypt(self, name, ciphertext):
        try:
            return NEW.cipher.decrypt(name, ciphertext)
        except ValueError:
            return OLD.cipher.decrypt(name, ciphertext)


def test_a_killed_change_of_key_beside_a_writer_is_finished_by_the_next(database, layout, state, rng, tally):
    def change(parent=None):
        with SQLSaver(database, serde=OLD) as source, SQLSaver(database, serde=NEW) as target:
            parent and parent.send("changing")
            copy_threads(source, target)
        parent and parent.recv()

    turns = dict.fromkeys([f"t{number}" for number in range(rounds(4, 16))], 2)
    with SQLSaver(database, layout=layout, serde=OLD) as saver:
        for thread_id in [*turns] * 2:
            take_turn(build(saver, state), thread_id)
    with SQLSaver(database, layout=layout, serde=EncryptedSerializer(Both())) as saver:
        for _ in range(rounds(3, 20)):
            with Child(change) as changer:
                changer.receive()
                for thread_id in rng.sample([*turns], 2):
                    turns[thread_id] += 1
                    assert take_turn(build(saver, state), thread_id) == turns[thread_id] * ENTRIES_PER_TURN
                assert not changer.has_spoken()
                assert changer.kill()
            tally["kills during a change of key"] += 1
    change()
    with SQLSaver(database, serde=NEW) as saver:
        graph = build(saver, state)
        assert {name: stored_length(graph, name) // ENTRIES_PER_TURN for name in turns} == turns
        assert_whole(graph)


def test_killed_retention_beside_a_writer_is_taken_over(database, layout, state, rng, tally, monkeypatch):
    def retain(parent):
        with SQLSaver(database, retention=Retention(keep_last=2, every=timedelta(milliseconds=10))) as saver:
            saver.setup()
            parent.send("retaining")
            parent.recv()

    monkeypatch.setattr(automatic, "_LEASE", 0.3)
    with SQLSaver(database, layout=layout) as saver:
        graph, turns = build(saver, state), 0
        for _ in range(rounds(3, 20)):
            with Child(retain) as retainer:
                retainer.receive()
                deadline = time.monotonic() + rng.uniform(0.1, 0.4)
                while time.monotonic() < deadline:
                    turns += 1
                    assert take_turn(graph, "t") == turns * ENTRIES_PER_TURN
                assert retainer.kill()
            tally["kills during background retention"] += 1
        for _ in range(3):
            take_turn(graph, "t")
        before = saver.list_threads()[0].checkpoints
        with Child(retain):
            wait_until(lambda: saver.list_threads()[0].checkpoints < before)
        assert stored_length(graph, "t") == (turns + 3) * ENTRIES_PER_TURN
        assert [found for found in saver.verify() if found.is_damage] == []
