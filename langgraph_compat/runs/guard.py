"""What the saver's read does for a run that is starting. It is the one call that LangGraph awaits before any node."""

from collections.abc import Callable
from typing import NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from langgraph_compat._util import threads_in_use
from langgraph_compat.db.database import Database
from langgraph_compat.runs import heartbeat, resumes
from langgraph_compat.runs.claim import ThreadClaim
from langgraph_compat.runs.request import OnBusy, Request, key_in, policy_named
from langgraph_compat.runs.run import MustWait, Run
from langgraph_compat.runs.turn import Turn
from langgraph_compat.serde import arguments, upstream
from langgraph_compat.wire.records import Metadata
from langgraph_compat.wire.triggers import PULL_PATH, START

ReadLatest = Callable[[], CheckpointTuple | None]


class Guard(NamedTuple):
    """A saver's settings for overlapping runs."""

    on_busy: OnBusy
    max_wait: float

    def claim(self, db: Database, run: Run, config: RunnableConfig, metadata: Metadata, latest: ReadLatest) -> None:
        """Give the run its thread, or raise. A read that is repeated after `MustWait` comes here again."""
        if run.turn is None:
            given, (thread_id, _, checkpoint_id) = config["configurable"], arguments.place_of(config)
            policy, key = policy_named(given.get("on_busy") or self.on_busy), key_in(given)
            if any(outer.claim and outer.claim.request.key == key for outer in run.outer_runs()):
                key = None  # a node has passed its own config on
            if policy == "allow" and key is None:
                run.is_reading = False
                return
            run.claim = ThreadClaim(run, db, Request(thread_id, checkpoint_id, policy, self.max_wait, key, metadata))
            run.turn = Turn(run.claim)
        turn, claim = run.turn, run.turn.claim
        # New input follows whatever came before it. Anything else was meant for the state that it found.
        needs_its_state = run.kind == "resume" or (run.kind == "update" and claim.is_fork)
        needs_its_state |= run.is_command and claim.request.policy == "enqueue"
        if not turn.attempt():
            if needs_its_state and run.pause_before is None:
                run.pause_before = resumes.pause_of(latest())
            raise MustWait
        run.is_reading, threads_in_use[run.token] = False, claim.thread_id
        if claim.is_ending:  # it was cancelled while it claimed
            run.close()
        heartbeat.start()
        goes_on_after_a_stop = turn.follows_a_stop and run.kind == "resume" and run.answer is None
        if run.pause_before is not None and not (turn.follows_its_caller or turn.is_inside or goes_on_after_a_stop):
            found = latest()
            # On a thread that is not paused, a command with no answer is new input.
            if not run.is_command or (found and resumes.due_nodes(found.checkpoint)):
                now = resumes.pause_of(found)
                resumes.check_unchanged(claim.thread_id, run.answer, run.pause_before, now, turn.was_overtaken)

    @staticmethod
    def check_start(run: Run, config: RunnableConfig, found: CheckpointTuple | None) -> None:
        """With the checkpoint that the run starts from."""
        if (claim := run.claim) is None:
            return
        claim.has_thread = found is not None
        if run.kind == "resume" and run.loop is not None:
            if upstream.STRICT_RESUME_KEY not in config["configurable"]:  # or else the caller has chosen
                resumes.check_ids(claim.thread_id, run.answer, found, claim.request.checkpoint_id is not None)
            if found is not None:
                due, nodes = resumes.due_nodes(found.checkpoint), run.loop.node_names()
                if START not in nodes and found.pending_writes:  # only the paths of its writes name an `@entrypoint`
                    address = arguments.address_of(found.config)
                    writes = claim.db.read(lambda conn: conn.backend.writes_at(address))
                    due = [*due, *(path[1] for write in writes if (path := PULL_PATH.fullmatch(write.task_path)))]
                resumes.check_nodes(claim.thread_id, due, nodes)
