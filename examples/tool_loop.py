"""A plain tool-calling loop is killed in mid-step, and resumes without repeating a finished tool call.

With no arguments, this starts the loop, kills it during its second tool call, and starts it again.
To do that yourself, run this twice and press Ctrl-C during the first run:

    python tool_loop.py trips.db

A Postgres URL works in place of the file.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from langgraph_compat import Sessions, SQLSaver

SESSION = "trip-to-lisbon"


def model(messages):
    """Stands in for a language model: it asks for three bookings, then sums up their results."""
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if results:
        return {"role": "assistant", "content": "; ".join(results), "tool_calls": []}
    calls = [{"id": f"call-{what}", "name": "book", "args": {"what": what}} for what in ("flight", "hotel", "taxi")]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def book(what, seconds):
    print(f"booking the {what}...", flush=True)
    time.sleep(seconds if what == "hotel" else 0)
    print(f"paid for the {what}", flush=True)
    return f"{what} booked"


def run(sessions, seconds):
    state = sessions.load(SESSION) or {"messages": [{"role": "user", "content": "Book my trip to Lisbon."}]}
    messages = state["messages"]
    while True:
        if messages[-1]["role"] != "assistant":
            # The last step's results are in the saved state by now, even if a kill came right after that save.
            sessions.clear_pending(SESSION)
            messages.append(model(messages))
            # Saved before any tool runs: asked again, a model would choose other calls with other ids.
            sessions.save(SESSION, state, {"tags": ["travel"]})
        if not (calls := messages[-1]["tool_calls"]):
            return messages[-1]["content"]
        finished = {result["tool_call_id"]: result for result in sessions.load_pending(SESSION)}
        for call in calls:
            if call["id"] in finished:
                print(f"already done: {finished[call['id']]['content']}", flush=True)
                continue
            content = book(**call["args"], seconds=seconds)
            finished[call["id"]] = {"role": "tool", "tool_call_id": call["id"], "content": content}
            sessions.save_pending(SESSION, [finished[call["id"]]])
        messages += [finished[call["id"]] for call in calls]
        sessions.save(SESSION, state)


def kill_and_resume(database):
    command = [sys.executable, __file__, database, "--seconds"]
    with subprocess.Popen([*command, "60"], stdout=subprocess.PIPE, text=True) as first:
        for line in first.stdout:
            print(line, end="", flush=True)
            if "hotel" in line:
                first.kill()
    print("-- killed; starting again --", flush=True)
    subprocess.run([*command, "0"], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("database", nargs="?")
    parser.add_argument("--seconds", type=float, default=5, help="how long booking the hotel takes")
    arguments = parser.parse_args()
    if arguments.database:
        with SQLSaver(arguments.database) as saver:
            print(f"answer: {run(Sessions(saver), arguments.seconds)}")
        return
    with tempfile.TemporaryDirectory() as folder:
        kill_and_resume(str(Path(folder, "trips.db")))


if __name__ == "__main__":
    main()
