"""copilot-ralph's loop state: a prompt, its counters and a summary of the last iteration."""

from typing import Any, ClassVar

from langgraph_compat.errors import RefusedError
from langgraph_compat.formats.base import SingleState
from langgraph_compat.formats.fields import Fields, Int64, Time
from langgraph_compat.formats.state import Snapshot
from langgraph_compat.formats.validation import Note, utc_text
from langgraph_compat.wire import messages
from langgraph_compat.wire.values import ignore


class Ralph(SingleState):
    name = "ralph"
    FIELDS: ClassVar[Fields] = {
        "version": Int64,
        "saved_at": Time,
        "prompt": str,
        "model": str,
        "working_dir": str,
        "promise_phrase": str | None,
        "iteration": Int64,
        "max_iterations": Int64,
        "last_summary": str | None,
        "consecutive_errors": Int64 | None,
        "consecutive_no_changes": Int64 | None,
    }
    SAVED = "saved_at"

    def derive(self, snapshot: Snapshot, own: dict[str, Any], note: Note) -> dict[str, Any]:
        chat = messages.read_all(snapshot.messages, ignore)
        asked = [message.text for message in chat if message.role == "user" and message.text]
        answers = [message for message in chat if message.role == "assistant"]
        if "prompt" not in own and not asked:
            raise RefusedError(
                f"Thread {snapshot.thread_id!r} has no `prompt` and no user message, and copilot-ralph cannot resume "
                "without a prompt. Choose another format."
            )
        found: dict[str, Any] = {"saved_at": utc_text(snapshot.time), "prompt": asked[0] if asked else ""}
        found |= {"model": "", "working_dir": "", "iteration": len(answers), "max_iterations": 0}
        if said := [message.text for message in answers if message.text]:
            found["last_summary"] = said[-1]
        if chat:
            note("the messages are dropped, except for a prompt and a last summary where the state has none")
        if unset := [key for key in ("model", "working_dir", "max_iterations") if key not in own]:
            note(f"the thread does not say, so pass these to copilot-ralph when you resume: {', '.join(unset)}")
        return found | own | {"version": 1}
