"""The types of arguments and results, for annotations and `isinstance`. Callers do not build the results."""

from langgraph_compat.archive.api import ExportReport
from langgraph_compat.archive.files import File
from langgraph_compat.db.targets import Target
from langgraph_compat.formats.api import FileReport
from langgraph_compat.layouts.js.hints import GraphLike
from langgraph_compat.maintenance.erasure import Erased
from langgraph_compat.maintenance.redaction import Redacted
from langgraph_compat.maintenance.removal import Kept, Removed
from langgraph_compat.maintenance.sizes import ChannelSize, Stats, ThreadSize
from langgraph_compat.maintenance.verification import Finding
from langgraph_compat.saver.locking import AsyncThreadLock, ThreadLock
from langgraph_compat.thread.listing import ThreadInfo
from langgraph_compat.transfer.access import DatabaseLike
from langgraph_compat.transfer.copy import Progress, TransferReport
from langgraph_compat.wire.losses import InterruptChange, Loss
from langgraph_compat.wire.records import LayoutName as Layout

__all__ = [
    "AsyncThreadLock",
    "ChannelSize",
    "DatabaseLike",
    "Erased",
    "ExportReport",
    "File",
    "FileReport",
    "Finding",
    "GraphLike",
    "InterruptChange",
    "Kept",
    "Layout",
    "Loss",
    "Progress",
    "Redacted",
    "Removed",
    "Stats",
    "Target",
    "ThreadInfo",
    "ThreadLock",
    "ThreadSize",
    "TransferReport",
]
