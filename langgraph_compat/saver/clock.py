"""The latest checkpoint is the one with the greatest id, and ids come from each worker's own clock."""

import logging
import time

from langgraph_compat.errors import RefusedError
from langgraph_compat.wire.ids import time_of
from langgraph_compat.wire.records import Address

logger = logging.getLogger("langgraph_compat")

LONGEST_WAIT = 2.0


def lead_to_wait_out(checkpoint_id: str) -> float:
    """How long until this machine's ids sort after one that a slightly faster clock made."""
    lead = (time_of(checkpoint_id) or 0) - time.time()
    return lead + 0.001 if 0 < lead <= LONGEST_WAIT else 0


def check_order(address: Address, parent_id: str | None) -> None:
    if parent_id is None or address.checkpoint_id >= parent_id:
        return
    made, parent_made = time_of(address.checkpoint_id), time_of(parent_id)
    problem = f"The id of {address} sorts before its parent's, {parent_id!r}, so it would never be read as the latest"
    if made is None or parent_made is None:
        logger.warning("%s. Use time-ordered ids.", problem)
        return
    message = f"{problem}. Its writer's clock is at least {parent_made - made:.1f} s ahead: synchronize the clocks."
    logger.error("%s", message)  # LangGraph can swallow an error from a subgraph's put
    raise RefusedError(message)
