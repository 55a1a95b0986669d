"""One value for each channel version, as Postgres needs.

SQLite holds each checkpoint whole, so two can give one version different values: LangGraph.js counts in
integers on every fork, and a value can be edited in place. Postgres finds a blob by its version alone.
"""

import math
import sqlite3
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from langgraph_compat.errors import RefusedError
from langgraph_compat.wire.postgres_document import version_key
from langgraph_compat.wire.records import Address, Checkpoint, Serialized, Version

_IN_MEMORY = 20_000
_NO_BLOB = 0


def _hash(data: bytes, seed: int = 0) -> int:
    return xxh3_64_intdigest(data, seed) >> 1  # SQLite's integers are signed


class _Ledger:
    """A map of integers to integers, which moves to a temporary file once it is large."""

    def __init__(self) -> None:
        self._recent: dict[int, int] = {}
        self._file: sqlite3.Connection | None = None

    def get(self, key: int) -> int | None:
        found = self._recent.get(key)
        if found is None and self._file is not None:
            row = self._file.execute("SELECT value FROM ledger WHERE key = ?", (key,)).fetchone()
            return None if row is None else int(row[0])
        return found

    def set(self, key: int, value: int) -> None:
        self._recent[key] = value
        if len(self._recent) >= _IN_MEMORY:
            if self._file is None:
                self._file = sqlite3.connect("")
                self._file.execute("CREATE TABLE ledger (key INTEGER PRIMARY KEY, value INTEGER)")
            self._file.executemany("REPLACE INTO ledger VALUES (?, ?)", sorted(self._recent.items()))
            self._recent.clear()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _variant(version: Version, number: int) -> Version:
    """A version just above this one, with the same counter."""
    if isinstance(version, str):
        return f"{version}{'' if '.' in version else '.'}{number:07}"
    return version + (number / 10**6 if version == int(version) else number * math.ulp(version))


class BlobVersions:
    """Gives one thread's blobs distinct versions. The same checkpoints in the same order get the same versions."""

    def __init__(self) -> None:
        self._ledger = _Ledger()
        self._namespace = ""
        # What the checkpoint before had, so that an unchanged channel costs one comparison.
        self._last: dict[str, tuple[Version, Serialized | None]] = {}

    def close(self) -> None:
        self._ledger.close()

    def distinct(self, address: Address, checkpoint: Checkpoint) -> tuple[Checkpoint, set[str]]:
        """The checkpoint with no version that stands for another value, and the channels with a new blob."""
        last = self._last if address.namespace == self._namespace else {}
        self._namespace, values = address.namespace, checkpoint.channel_values
        held = {
            channel: (version, value if isinstance(value := values.get(channel), Serialized) else None)
            for channel, version in checkpoint.channel_versions.items()
        }
        changed = {channel: pair for channel, pair in held.items() if last.get(channel) != pair}
        claims = self._claims(changed)
        if taken := [changed[channel][0] for channel, _, content, known in claims if known not in (None, content)]:
            renamed = {version: self._free(address, checkpoint, version, held) for version in taken}
            checkpoint = _renamed(checkpoint, renamed)
            held = {channel: (renamed.get(version, version), value) for channel, (version, value) in held.items()}
            claims = self._claims(held)
        self._last, new = held, set()
        for channel, key, content, known in claims:
            if known is None:
                self._ledger.set(key, content)
                new.add(channel)
        return checkpoint, new

    def _claims(self, held: dict[str, tuple[Version, Serialized | None]]) -> list[tuple[str, int, int, int | None]]:
        """Each channel, its blob's key and content as hashes, and the content that has the key already."""
        claims = []
        for channel, (version, value) in held.items():
            key = _hash(f"{self._namespace}\0{channel}\0{version_key(version)}".encode(errors="surrogatepass"))
            # A blob would show through where a checkpoint has no value or an inline one, so those count too.
            content = _NO_BLOB if value is None else _hash(value.data, _hash(value.tag.encode(), key))
            claims.append((channel, key, content, self._ledger.get(key)))
        return claims

    def _free(
        self,
        address: Address,
        checkpoint: Checkpoint,
        version: Version,
        held: dict[str, tuple[Version, Serialized | None]],
    ) -> Version:
        """Every channel at this version moves with it, so that equal versions stay equal."""
        counter = _hash(f"{self._namespace}\0{version!r}".encode(errors="surrogatepass"))
        number = self._ledger.get(counter) or 1
        while True:
            variant = _variant(version, number)
            moved = {channel: (variant, value) for channel, (own, value) in held.items() if own == version}
            if all(known in (None, content) for *_, content, known in self._claims(moved)):
                break
            number += 1
        self._ledger.set(counter, number)
        if any(_is_between(version, other, variant) for other in _all_versions(checkpoint)):
            raise RefusedError(
                f"In {address}, version {version!r} has two different values, and Postgres keeps one for each "
                "version. No version next to it is free. Keep this thread on SQLite."
            )
        return variant


def _is_between(low: Version, version: Version, high: Version) -> bool:
    if isinstance(low, str) or isinstance(version, str) or isinstance(high, str):
        return type(version) is type(low) and str(low) < str(version) <= str(high)
    return low < version <= high


def _all_versions(checkpoint: Checkpoint) -> Iterable[Version]:
    yield from checkpoint.channel_versions.values()
    for seen in checkpoint.versions_seen.values():
        yield from seen.values()


def _renamed(checkpoint: Checkpoint, renamed: dict[Version, Version]) -> Checkpoint:
    def moved(versions: dict[str, Version]) -> dict[str, Version]:
        return {channel: renamed.get(version, version) for channel, version in versions.items()}

    fields = {**checkpoint.fields, "channel_versions": moved(checkpoint.channel_versions)}
    if "versions_seen" in fields:
        fields["versions_seen"] = {node: moved(seen) for node, seen in checkpoint.versions_seen.items()}
    return Checkpoint(fields, checkpoint.channel_values)
