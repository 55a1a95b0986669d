"""Several processes send turns twice, answer, and stop each other's runs on a few threads, and some are killed."""

import json
import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from langgraph.config import get_config

from langgraph_compat import SQLSaver
from langgraph_compat.errors import DuplicateRunError, RunStoppedError, ThreadBusyError
from tests.faults import rounds
from tests.runs.desk import answer, on, payments, say
from tests.support import run_sql
from tests.support.processes import Child, needs_fork, wait_until

WORKERS, THREADS, KILLS = 4, ["x", "y"], rounds(2, 25)
# The error of each request that is refused or stopped, and so promises nothing.
REFUSALS = ThreadBusyError, DuplicateRunError, RunStoppedError


def serve(database, layout, path, seed):
    def note(*event):
        with open(path, "a") as file:
            file.write(json.dumps([os.getpid(), *event]) + "\n")

    def did(entry):
        given = get_config()["configurable"]
        note("begin", given["thread_id"], given["request"], entry)
        time.sleep(random.uniform(0, 0.01))
        note("end", given["thread_id"], given["request"], entry)

    def send(thread_id, given, request, **options):
        config = on(thread_id, worker=f"pid-{os.getpid()}-", request=request, **options)
        with suppress(*REFUSALS):
            log = graph.invoke(given, config, durability=random.choice(["sync", "async", "exit"])).get("log", [])
            note("returned", thread_id, request, log)

    def work(parent):
        nonlocal graph
        random.seed(seed)
        with SQLSaver(database, layout=layout) as saver, ThreadPoolExecutor(2) as pool:
            graph = payments(saver, did, "delta" if layout == "compact" else "list")
            for number in range(10**6):
                if parent.poll():
                    return
                thread_id, name = random.choice(THREADS), f"{seed}.{number}"
                action = random.choices(["turn", "twice", "pay", "stop"], [3, 3, 4, 0.3])[0]
                if action == "stop":
                    note("stop", thread_id, name, saver.stop_run(thread_id))
                elif action == "pay":
                    send(thread_id, say(f"pay{name}"), name)
                    clicks = [pool.submit(send, thread_id, answer(word), f"{name}{word}") for word in ("yes", "no")]
                    [click.result() for click in clicks]
                else:
                    keys = {"idempotency_key": name} if action == "twice" else {}
                    sent = [f"{name}a", f"{name}b"]
                    clicks = [pool.submit(send, thread_id, say(name if keys else one), one, **keys) for one in sent]
                    [click.result() for click in clicks]

    graph = None
    return Child(work)


@needs_fork
def test_no_turn_is_lost_and_no_payment_is_made_twice(database, layout, tmp_path, rng, tally):
    path, killed = tmp_path / "events", set()
    with SQLSaver(database) as saver:
        saver.setup()
    with ExitStack() as stack:
        workers = [stack.enter_context(serve(database, layout, path, rng.getrandbits(32))) for _ in range(WORKERS)]
        for _ in range(KILLS):
            time.sleep(rng.uniform(0.5, 1.5))
            victim = workers.pop(rng.randrange(WORKERS))
            victim.kill(), killed.add(victim.pid)
            with open(path, "a") as file:
                file.write(json.dumps([victim.pid, "killed", None, None, None]) + "\n")
            # To spare the test the ten seconds in which the dead process's claims run out.
            its = f"CAST(metadata AS TEXT) LIKE '%pid-{victim.pid}-%'"
            run_sql(database, f"UPDATE compat_runs SET expires_at = 0, yields_at = 0 WHERE {its}")
            workers.append(stack.enter_context(serve(database, layout, path, rng.getrandbits(32))))
        # New input overtakes most pauses, so a short run may not have made a payment yet.
        since = len(path.read_text())
        wait_until(lambda: re.search(r'"begin", .*"(yes|no) pay', path.read_text()[since:]), patience=120)
        [worker.send("enough") for worker in workers], [worker.receive() for worker in workers]
    with SQLSaver(database, layout=layout) as saver:
        graph = payments(saver, print, "delta" if layout == "compact" else "list")
        final = {thread_id: graph.get_state(on(thread_id)).values["log"] for thread_id in THREADS}
        assert saver.verify() == []

    working, paid, served = {}, {}, Counter()
    events = [json.loads(line) for line in path.read_text().splitlines()]
    for pid, event, thread_id, request, detail in events:
        if event == "killed":
            working = {name: who for name, who in working.items() if who != pid}
            paid = {name: who for name, who in paid.items() if who != pid}  # an unfinished run's may be repeated
        elif event == "begin":
            assert thread_id not in working, f"{detail} began beside another run's node"
            working[thread_id] = pid
            if detail.startswith(("yes ", "no ")):
                payment = detail.split()[1]
                assert payment not in paid, f"{payment} was decided twice"
                paid[payment] = pid
        elif event == "end":
            del working[thread_id]
        elif event == "returned":
            assert final[thread_id][: len(detail)] == detail, f"the result of {request} is not in its thread"
            if request.endswith(("yes", "no")):
                paid |= {entry.split()[1]: None for entry in detail if entry.startswith(("yes ", "no "))}
            if request[-1] in "ab" and detail[-1] == f"reply {request[:-1]}":
                served[request[:-1]] += 1
    assert set(served.values()) == {1}, "a request with a key was served twice"
    assert paid
    tally.update(f"overlapping runs: {event}" for _, event, *_ in events if event in ("returned", "killed", "stop"))
