"""What storing a thread asks of the serializers at both ends. This one is for a target that has none."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from langgraph_compat.storage.transfer.fingerprint import fingerprint
from langgraph_compat.wire.compact.tree import Cipher
from langgraph_compat.wire.records import Checkpoint, Stored, ThreadItem


@dataclass
class Condition:
    """What reading the target's thread showed about how it is stored."""

    # Some of it is not as the target's serializer would write it.
    is_stale: bool = False
    # Some of it may be under an earlier key, which the target's cipher accepts without saying so.
    may_be_stale: bool = False


class Recoding:
    """Follows one thread. Values are opened first and sealed last, since equal values have unequal ciphertexts."""

    # Whether no value may be stored around the target's serializer: inline, or in metadata.
    hides = False
    cipher: Cipher | None = None

    def from_source(self, items: Iterable[ThreadItem]) -> Iterator[ThreadItem]:
        return iter(items)

    def from_target(self, items: Iterable[ThreadItem], condition: Condition | None = None) -> Iterator[ThreadItem]:
        return iter(items)

    def is_in_place(self) -> bool:
        """Whether source and target began with the same stored bytes. Ask once an item of each has been read."""
        return False

    def serialized(self, channel: str, value: Stored) -> Stored:
        """An opened value as the target's serializer writes it, before its cipher."""
        return value

    def sealed(self, channel: str, value: Stored) -> Stored:
        return value

    def sealed_whole(self, checkpoint: Checkpoint | Stored) -> Checkpoint | Stored:
        """The checkpoint in one piece. It stays a `Checkpoint`, unsealed, if its values cannot share a document."""
        return checkpoint

    def fingerprint(self, item: ThreadItem) -> int:
        """Of an opened item."""
        return fingerprint(item)
