"""When a failed operation is tried again, and how long it waits."""

import logging
import random
import time

from langgraph_compat.db import driver_errors, telemetry
from langgraph_compat.db.connector import Connector

logger = logging.getLogger("langgraph_compat")

# A database that has never answered is more often a wrong address than a restart.
_FIRST_CONTACT_RETRY = 2.0


class Retries:
    """The failures of one operation. `started` is the time of its first attempt."""

    def __init__(self, connector: Connector, timeout: float, started: float, has_answered: bool) -> None:
        self._connector, self._timeout = connector, timeout
        # Noticing a dead host can take longer than all the retries may.
        self._started = time.monotonic() if has_answered else started
        self._pause, self._failed = 0.0, 0
        # A single host name can lead to a new primary too, which the first new connection finds out.
        self._stale_connections = connector.pooled_connections + 1

    def pause_after(self, error: Exception, has_answered: bool) -> float | None:
        """The seconds to wait before the next attempt, or None if there is to be none."""
        connector, cause = self._connector, driver_errors.driver_error(error)
        timeout = self._timeout if has_answered else min(self._timeout, _FIRST_CONTACT_RETRY)
        if cause is None or not connector.reconnects or time.monotonic() - self._started + self._pause >= timeout:
            return None
        is_demoted, is_disconnect = driver_errors.code(cause) == "25006", driver_errors.is_disconnect(cause)
        self._stale_connections -= is_demoted
        may_find_primary = is_demoted and (connector.fails_over or self._stale_connections >= 0)
        if not (is_disconnect or may_find_primary or driver_errors.is_conflict(cause)):
            return None
        level = logging.WARNING if self._pause and has_answered else logging.INFO
        logger.log(level, "Retrying on %s after %s", connector.description, type(cause).__name__)
        self._failed += 1
        if (usage := telemetry.usage.get()) is not None:
            usage.retries += 1
        # After a restart or a switchover, each failure only rids a pool of one stale connection.
        if (is_demoted or is_disconnect) and self._failed <= connector.pooled_connections:
            return 0.0
        pause, self._pause = self._pause, min(1.0, self._pause * 2 or 0.05)
        return pause * random.uniform(0.5, 1)
