"""Kills during a change of key or background retention, on distributed tables."""

from tests.faults.test_key_changes import *  # noqa: F403
