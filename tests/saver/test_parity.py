"""Seeded random calls go to the official saver and to ours, and every answer must be equal."""

import copy
import random
from collections import Counter
from contextlib import ExitStack

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.serde.types import _DeltaSnapshot

from langgraph_compat import SQLSaver
from tests.support import official_saver
from tests.support.goldens import rows_of
from tests.support.savers import LAYOUTS, config, exact

STEPS = 250
THREADS = ("a", "b", "ü'%")
NAMESPACES = ("", "", "", "child:1", "child:1|leaf:2")
CHANNELS = ("messages", "document", "small", "other", "delta")
SPECIAL_CHANNELS = ("__error__", "__interrupt__", "__resume__", "__scheduled__")
# Only where the two official savers agree; `test_metadata.py` covers the rest.
METADATA = {"source": ("loop", "input"), "step": (-1, 2, 3), "user": ("ann", "bö")}


class Driver:
    """Makes calls that the runtime could make, on the savers in `savers`, of which the first is the model."""

    def __init__(self, seed, savers):
        self.rng = random.Random(seed)
        self.savers = savers
        self.stored = []  # The arguments and the result of each `put`.
        self.answered = Counter()

    def call(self, method, *args, **kwargs):
        answers = {}
        for name, saver in self.savers.items():
            answer = getattr(saver, method)(*copy.deepcopy(args), **copy.deepcopy(kwargs))
            answers[name] = list(answer) if method == "list" else answer
        expected = answers.pop("official")
        for name, answer in answers.items():
            assert exact(answer) == exact(expected), f"{name}: {method} {args} {kwargs}"[:500]
        self.answered[method] += bool(expected)
        return expected

    def text(self, size):
        return self.rng.randbytes(size // 2).hex()

    def small(self):
        rng = self.rng
        return rng.choice([None, True, False, rng.randint(-5, 5), 0.5, "", self.text(8), b"\0", [1, {"a": 2}], {3}])

    def changed(self, channel, old):
        rng = self.rng
        if channel == "messages":
            messages = list(old or [])
            at = rng.randint(0, len(messages)) if rng.random() < 0.3 else len(messages)
            fresh = [AIMessage(self.text(rng.choice([10, 400, 3000])), id=self.text(8)) for _ in range(4)]
            messages[at : at + rng.randint(0, 2)] = fresh[: rng.randint(0, 4)]
            return messages
        if channel == "document":
            body = old["body"] if old else self.text(20_000)
            at = rng.choice([len(body), rng.randint(0, len(body))])
            return {"body": body[:at] + self.text(rng.choice([2, 2000])) + body[at + rng.randint(0, 500) :]}
        if channel == "delta":
            return _DeltaSnapshot([self.text(rng.choice([4, 3000])) for _ in range(3)])
        return self.small()

    def somewhere(self):
        """Mostly a stored checkpoint; otherwise the head of a namespace, or nothing at all."""
        if self.stored and self.rng.random() < 0.8:
            return self.rng.choice(self.stored)[1]
        return config(self.rng.choice(THREADS), self.rng.choice(NAMESPACES), self.rng.choice([None, None, "0"]))

    def put(self):
        rng, parent, before = self.rng, config(self.rng.choice(THREADS), self.rng.choice(NAMESPACES)), {}
        if self.stored and rng.random() < 0.88:
            (_, before, *_), parent = self.stored[-1] if rng.random() < 0.7 else rng.choice(self.stored)
        values, versions = dict(before.get("channel_values", {})), dict(before.get("channel_versions", {}))
        new_versions = {}
        # A snapshot belongs to one checkpoint: the next one has a new version and no value.
        for channel in sorted({*rng.sample(CHANNELS, rng.randint(0, 3)), *({"delta"} & values.keys())}):
            number = int(versions.get(channel, "0").split(".")[0]) + 1
            new_versions[channel] = f"{number:032}.{rng.random():016}"
            old = values.pop(channel, None)
            if rng.random() < (0.3 if channel == "delta" else 0.9):
                values[channel] = self.changed(channel, old)
        checkpoint = {
            "v": 4,
            "id": f"{self.answered['put'] + 1:08}",
            "ts": "2025-01-01T00:00:00+00:00",
            "channel_values": values,
            "channel_versions": versions | new_versions,
            "versions_seen": {"node": versions},
            "updated_channels": list(new_versions),
        }
        arguments = parent, checkpoint, self.metadata(3), new_versions
        self.stored.append((arguments, self.call("put", *arguments)))

    def put_again(self):
        if self.stored:
            parent, checkpoint, _, new_versions = self.rng.choice(self.stored)[0]
            self.call("put", parent, checkpoint, self.metadata(3), new_versions)

    def metadata(self, size):
        return {key: self.rng.choice(METADATA[key]) for key in self.rng.sample(list(METADATA), size)}

    def put_writes(self):
        if not self.stored:
            return
        rng = self.rng
        where = rng.choice(self.stored[-4:])[1]
        if rng.random() < 0.1:  # Ahead of its checkpoint.
            where = {"configurable": where["configurable"] | {"checkpoint_id": f"{self.answered['put'] + 1:08}"}}
        pool = rng.choice([CHANNELS, CHANNELS, SPECIAL_CHANNELS, CHANNELS + SPECIAL_CHANNELS])
        writes = [
            (channel, self.changed("messages", None) if rng.random() < 0.2 else self.small())
            for channel in rng.choices(pool, k=rng.choice([0, 1, 2, 3, 12]))
        ]
        task_id, task_path = rng.choice([("1", "~b"), ("2", "~a"), ("3", ""), ("Z", "~a"), ("a", "~B")])
        self.call("put_writes", where, writes, task_id, task_path)

    def get_tuple(self):
        self.call("get_tuple", self.somewhere())

    def list(self):
        rng, place = self.rng, self.somewhere()["configurable"]
        keys = list(place)[: rng.choice([0, 1, 1, 2, 2, 3])]
        before = rng.choice(self.stored)[1] if self.stored and rng.random() < 0.4 else None
        self.call(
            "list",
            {"configurable": {key: place[key] for key in keys}} if keys else None,
            filter=self.metadata(rng.choice([0, 0, 1, 2])),
            before=before,
            limit=rng.choice([None, 0, 1, 2, 5]),
        )

    def history(self):
        channels = self.rng.sample([*CHANNELS, "absent"], self.rng.randint(0, 4))
        self.call("get_delta_channel_history", config=self.somewhere(), channels=channels)

    def delete_thread(self):
        gone = self.rng.choice(THREADS)
        self.call("delete_thread", gone)
        self.stored = [one for one in self.stored if one[1]["configurable"]["thread_id"] != gone]

    def run(self):
        weights = {
            self.put: 28,
            self.put_again: 2,
            self.put_writes: 28,
            self.get_tuple: 14,
            self.list: 12,
            self.history: 14,
            self.delete_thread: 1.5,
        }
        for operation in self.rng.choices(list(weights), list(weights.values()), k=STEPS):
            operation()


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_get_the_official_answers(seed, kind, make_database):
    compare_with_official(seed, {name: make_database(kind) for name in ("official", *LAYOUTS)})


def compare_with_official(seed, targets, official_reads_ours=True):
    with ExitStack() as stack:
        savers = {"official": stack.enter_context(official_saver(targets["official"]))}
        savers |= {name: stack.enter_context(SQLSaver(targets[name], layout=name)) for name in LAYOUTS}
        driver = Driver(seed, savers)
        driver.run()
        assert min(driver.answered[method] for method in ("get_tuple", "list", "get_delta_channel_history")) > 5

        # Savers that remember nothing, and the official one on our rows.
        savers |= {f"new {name}": stack.enter_context(SQLSaver(targets[name])) for name in LAYOUTS}
        if official_reads_ours:
            savers["official on ours"] = stack.enter_context(official_saver(targets["python"]))
        assert len(driver.call("list", None)) == len(driver.stored)

    expected = rows_of(targets["official"])
    assert exact(rows_of(targets["python"], expected)) == exact(expected)
