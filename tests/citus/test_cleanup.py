"""Kills and racing writers during erasures, shared exports and reclaims, on distributed tables."""

from tests.faults.test_cleanup import *  # noqa: F403
