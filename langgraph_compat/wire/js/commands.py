"""A `Command` given as a run's input, which the two runtimes keep differently.

Python leaves its writes pending until the step ends. JS forgets pending ones at the next resume, so a
node that only a `goto` started would never continue.
"""

import math
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from langgraph_compat.wire import codec
from langgraph_compat.wire.js import versions
from langgraph_compat.wire.js.outline import BRANCH_PREFIX
from langgraph_compat.wire.js.tasks import NULL_TASK
from langgraph_compat.wire.records import RESUME, TASKS, Checkpoint, Value, Write


def is_goto(write: Write) -> bool:
    return write.task_id == NULL_TASK and (write.channel == TASKS or write.channel.startswith(BRANCH_PREFIX))


def is_update(write: Write) -> bool:
    return write.task_id == NULL_TASK and write.channel != RESUME and not is_goto(write)


def with_gotos(checkpoint: Checkpoint, writes: Iterable[Write]) -> Checkpoint:
    """A JS checkpoint with its pending gotos applied. Python may apply them again, to the same effect."""
    values: dict[str, Value] = {}
    sends = []
    for write in filter(is_goto, writes):
        if write.channel == TASKS:
            sends.append(codec.load(write.value))
        else:  # A deferred node's channel needs this pair, and any other takes any value.
            values[write.channel] = codec.dump("json", [codec.load(write.value), True])
    if sends:
        values[TASKS] = codec.dump("json", sends)
    values = {name: value for name, value in values.items() if checkpoint.channel_values.get(name) != value}
    if not values:
        return checkpoint
    counter = math.floor(max(map(versions.as_number, checkpoint.channel_versions.values()), default=0))
    version = versions.as_number(f"{counter + 1}.0.{xxh3_64_intdigest(checkpoint.id.encode())}")
    fields = {**checkpoint.fields, "channel_versions": checkpoint.channel_versions | dict.fromkeys(values, version)}
    fields.pop("updated_channels", None)
    return Checkpoint(fields, checkpoint.channel_values | values)
