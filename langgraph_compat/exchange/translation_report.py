"""What a translation changed that its user must know."""

from dataclasses import dataclass, field
from typing import NamedTuple

from langgraph_compat.wire.js.losses import Loss


class InterruptChange(NamedTuple):
    """A pending interrupt's id before and after. An answer sent to the old id is ignored."""

    thread_id: str
    old_id: str
    new_id: str


@dataclass
class TranslationReport:
    """Filled as each thread is translated. `losses` lists only those that were accepted."""

    interrupts: list[InterruptChange] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
