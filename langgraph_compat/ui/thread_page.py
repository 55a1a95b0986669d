"""A thread's page: one of four views of a checkpoint, beside the lineage."""

from functools import cached_property, partial
from typing import Any

from flask import Response, render_template, request

from langgraph_compat.db.connection import Connection
from langgraph_compat.thread import checkpoints, history, listing, reviews, state, tasks
from langgraph_compat.thread.branch import skips_steps
from langgraph_compat.thread.conversation import read, summary_beside
from langgraph_compat.thread.history import Node
from langgraph_compat.thread.messages import MESSAGES
from langgraph_compat.thread.thread import UNREADABLE, NotFoundError, Thread
from langgraph_compat.ui import conversation, images, picture, text
from langgraph_compat.ui.source import Source
from langgraph_compat.wire import secrets
from langgraph_compat.wire.records import CheckpointRecord
from langgraph_compat.wire.tagged_json import to_json

VIEWS = {"conversation": "/thread", "changes": "/thread/changes", "state": "/thread/state", "writes": "/thread/writes"}
MESSAGES_PER_PAGE = 60


def thread_page(source: Source, view: str) -> Response | str:
    if (thread_id := request.args.get("id")) is None:
        raise NotFoundError("The address names no thread. Choose one from the list.")
    with source.open() as db:
        info = listing.one(db, thread_id, source.key)

        def render(conn: Connection) -> tuple[str, text.Folds]:
            page, folds = ThreadPage(Thread(conn, thread_id, source.key), view), text.Folds()
            try:
                shown, problem = getattr(page, view)(), None
            except UNREADABLE as error:
                shown, problem = {}, source.runnable(str(error), thread_id)
            context = {"page": page, "info": info, "folds": folds, "problem": problem, **shown}
            return render_template("thread.html" if problem else f"{view}.html", **context), folds

        html, folds = db.snapshot(render)
    if (wanted := request.args.get("text")) is None:
        return html
    if wanted not in folds.whole:
        raise NotFoundError("This checkpoint has no such value any more. Open the thread again.")
    return Response(folds.whole[wanted], mimetype="text/plain")


class ThreadPage:
    def __init__(self, thread: Thread, view: str) -> None:
        self._thread, self.thread_id, self.view = thread, thread.thread_id, view
        self.nodes = history.lineage(thread)
        self.node = self._selected_node(request.args.get("ns"), request.args.get("checkpoint"))
        # A page that names no checkpoint follows the thread as it grows.
        self.is_pinned = "checkpoint" in request.args or bool(self.node.address.namespace)
        self._before, self._rows = (request.args.get(name, type=int) for name in ("before", "rows"))
        self.picture = picture.draw(picture.rows_of(self.nodes), self.node, self._rows)
        self.steps = history.steps_to(thread, list({self.node, *(dot.row.node for dot in self.picture.dots)}))
        self.whole_url = partial(self.url, view, self.node)

    def _selected_node(self, namespace: str | None, checkpoint_id: str | None) -> Node:
        """The checkpoint to show. The lineage is tried first, so that a damaged checkpoint still gets a page."""
        if self.nodes and namespace is None and checkpoint_id is None:
            # The first namespace is the root's, unless the run has stored only a subgraph's checkpoints.
            namespace = self.nodes[0].address.namespace
        if not (nodes := [node for node in self.nodes if namespace in (None, node.address.namespace)]):
            raise NotFoundError(f"Thread {self.thread_id!r} has no namespace {namespace!r}.")
        if checkpoint_id is None:
            return nodes[-1]
        if len(named := [node for node in nodes if node.address.checkpoint_id == checkpoint_id]) == 1:
            return named[0]
        address = checkpoints.find(self._thread, namespace, checkpoint_id).address
        return next(node for node in nodes if node.address == address)

    @cached_property
    def record(self) -> CheckpointRecord:
        return checkpoints.find(self._thread, *self.node.address[1:])

    def url(self, view: str, node: Node | None = None, **query: Any) -> str:
        """A link keeps the place in the conversation, and the lineage's rows at a checkpoint."""
        here, there = self.node.address.namespace, (node or self.node).address.namespace
        # Inside a subgraph, `outer` holds the place in the root graph's conversation.
        places = {"": request.args.get("outer", type=int), here: self._before}
        kept = {"before": places.get(there), "outer": places[""] if there else None}
        query = kept | {"rows": None if node else self._rows} | query
        node = node or (self.node if self.is_pinned else None)
        place = {"ns": node.address.namespace, "checkpoint": node.address.checkpoint_id} if node else {}
        return text.link(VIEWS[view], id=self.thread_id, **place, **query)

    def image_url(self, block: dict[str, str]) -> str:
        _, namespace, checkpoint_id = self.node.address
        return text.link(
            images.PATH, id=self.thread_id, ns=namespace, checkpoint=checkpoint_id, key=images.key_of(block)
        )

    @property
    def pending(self) -> tasks.RunState:
        return self.steps[self.node].pending or tasks.RunState(None)

    def conversation(self) -> dict[str, Any]:
        end = None if self._before is None else max(1, self._before)
        window = slice(-MESSAGES_PER_PAGE, None) if end is None else slice(max(0, end - MESSAGES_PER_PAGE), end)
        chat = read(self._thread, self.record, pending=not self.node.children, full=True)
        if not chat:
            return {"turns": [], **self.state()}
        start, end, _ = window.indices(len(chat))
        # After a new input, what became of the calls that have no result is stored at the input's parent.
        is_open = any(result is None or result["outcome"] == "unanswered" for *_, result in reviews.paired(chat))
        inputs = [
            node
            for node in (self._ancestors if is_open else ())
            if node.parent
            and (node.parent.has_stopped or MESSAGES in node.parent.written)
            and (node.metadata.get("source") != "loop" or skips_steps(node.parent.metadata, node.metadata))
        ][:MESSAGES_PER_PAGE]
        turns = conversation.turns_of(chat, self.pending, list(history.steps_to(self._thread, inputs).values()))
        if summary := summary_beside(self._thread, self.record):
            kept = [at for at, message in enumerate(chat) if not message["compacted"]][summary[0] :]
            if first := next((turn for turn in turns if kept and turn.index >= kept[0]), None):
                first.summary = summary[1]
        # A page that would start among the results of a turn starts with that turn.
        start = max(turn.index for turn in turns if turn.index <= start)
        return {
            "turns": [turn for turn in turns if start <= turn.index < end],
            "earlier": start,
            "per_page": MESSAGES_PER_PAGE,
            "later": len(chat) - end,
            "next_end": min(len(chat), end + MESSAGES_PER_PAGE),
        }

    @cached_property
    def _ancestors(self) -> list[Node]:
        """This checkpoint and its ancestors, newest first."""
        line, node = dict[Node, None](), self.node
        while node not in line:
            line[node], node = None, node.parent or node
        return list(line)

    @cached_property
    def subagents(self) -> dict[str, Node]:
        """By the id of the tool call that started it, the first checkpoint of each subgraph up to this one."""
        made = [node for node in self._ancestors if node.parent and node.parent.subgraphs][:MESSAGES_PER_PAGE]
        ran = [task for step in history.steps_to(self._thread, made).values() for task in step.tasks]
        started = {first.address.namespace.rpartition(":")[2]: first for n in self._ancestors for first in n.subgraphs}
        found = {
            str(call["id"]): started[task.id]
            for task in (*reversed(ran), *self.pending.tasks)
            if task.id in started
            for call in task.calls
        }
        history.name_subagents(self._thread, found.values())
        return found

    def state(self) -> dict[str, Any]:
        address = self.record.address
        about = {"id": address.checkpoint_id, "namespace": address.namespace, "parent": self.record.parent_id}
        about = {name: value for name, value in about.items() if value} | {
            "metadata": to_json(secrets.shown(self.record.metadata))
        }
        return {"state": state.shown_values(self._thread, self.record), "about": about}

    def changes(self) -> dict[str, Any]:
        before = state.parent_values(self._thread, self.record) if self.node.parent else {}
        found = state.changes(before, state.shown_values(self._thread, self.record))
        return {"changes": [(change, list(state.hunks(change))) for change in found]}

    def writes(self) -> dict[str, Any]:
        by_task: dict[tuple[str, str | None], list[tuple[str, Any]]] = {}
        for write in checkpoints.describe(self._thread, self.record)["writes"]:
            by_task.setdefault((write["task_id"], write["node"]), []).append((write["channel"], write["value"]))
        return {"by_task": list(by_task.items())}
