"""Faults injected into real components on loopback. `LANGGRAPH_COMPAT_FAULTS=long` runs many more of each."""

import os

IS_LONG = os.environ.get("LANGGRAPH_COMPAT_FAULTS") == "long"


def rounds(quick, long):
    return long if IS_LONG else quick
