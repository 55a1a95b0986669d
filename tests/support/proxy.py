"""A loopback TCP proxy that adds distance, and cuts or holds a connection at a chosen request.

As a process, it prints its port and serves until its standard input closes:

    python -m tests.support.proxy TARGET_PORT --round-trip-ms 4
"""

import argparse
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from enum import Enum
from queue import SimpleQueue
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"
CHUNK = 2**20


class Fault(Enum):
    LOSE_REQUEST = "the server never sees the request"
    LOSE_REPLY = "the server answers, and the client is cut off instead of hearing it"
    CUT_MEANWHILE = "the client is cut off while the server works on the request"
    DELIVER_LATE = "the client is cut off, and the server gets the request on `release`"
    HOLD_REQUEST = "the server gets the request on `release`"
    HOLD_REPLY = "the client gets the answer on `release`"


class Trap:
    """Springs once, on the first request that contains `marker` after `skip` such requests have passed."""

    def __init__(self, fault, marker, skip):
        self.fault = fault
        self.marker = marker
        self.skip = skip
        self.sprung = threading.Event()
        # Set when the server has answered the trapped request.
        self.answered = threading.Event()
        self.released = threading.Event()

    def release(self):
        self.released.set()


def with_port(url, port):
    parts = urlsplit(url)
    return parts._replace(netloc=f"{parts.netloc.rpartition(':')[0]}:{port}").geturl()


def _in_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _hang_up(*ends):
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _received(end):
    with suppress(OSError):
        while data := end.recv(CHUNK):
            yield data


def _delayed(end, seconds):
    """Each chunk `seconds` after it arrived. Reading goes on meanwhile, so throughput is not limited."""
    arrivals = SimpleQueue()

    def read():
        for data in _received(end):
            arrivals.put((time.monotonic() + seconds, data))
        arrivals.put(None)

    _in_background(read)
    for due, data in iter(arrivals.get, None):
        if (wait := due - time.monotonic()) > 0:
            time.sleep(wait)
        yield data


class _Session:
    def __init__(self, proxy, client, server):
        self.proxy, self.client, self.server = proxy, client, server
        self.trap = None
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _chunks(self, end):
        return _delayed(end, self.proxy.round_trip / 2) if self.proxy.round_trip else _received(end)

    def run(self):
        replies = threading.Thread(target=self._pass_replies, daemon=True)
        replies.start()
        with suppress(OSError):
            self._pass_requests()
        with suppress(OSError):
            self.server.shutdown(socket.SHUT_WR)  # the server still finishes what it has received
        replies.join()
        self.client.close()
        self.server.close()

    def _pass_requests(self):
        for data in self._chunks(self.client):
            if trap := self.proxy.spring(data):
                if trap.fault in (Fault.LOSE_REQUEST, Fault.CUT_MEANWHILE, Fault.DELIVER_LATE):
                    _hang_up(self.client)
                if trap.fault is Fault.LOSE_REQUEST:
                    return
                if trap.fault in (Fault.DELIVER_LATE, Fault.HOLD_REQUEST):
                    trap.released.wait()
                self.trap = trap
            self.server.sendall(data)

    def _pass_replies(self):
        with suppress(OSError):
            for data in self._chunks(self.server):
                trap, self.trap = self.trap, None
                if trap:
                    trap.answered.set()
                    if trap.fault is Fault.LOSE_REPLY:
                        break
                    if trap.fault is Fault.HOLD_REPLY:
                        trap.released.wait()
                self.client.sendall(data)
        _hang_up(self.client, self.server)


class Proxy:
    """Forwards `port` to `target_port`, both on loopback. Use it in a `with` block."""

    def __init__(self, target_port, round_trip_ms=0.0):
        self.round_trip = round_trip_ms / 1000
        self._target = LOOPBACK, target_port
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._sessions = set()
        self._traps = []

    def __enter__(self):
        _in_background(self._accept)
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()
        for trap in self._traps:
            trap.release()
        self.cut_all()

    def url(self, direct_url):
        """The URL that reaches the same database through this proxy, unencrypted so that traps can read it."""
        return with_port(direct_url, self.port) + ("&" if "?" in direct_url else "?") + "sslmode=disable"

    def trap(self, fault, marker=b"", skip=0):
        with self._lock:
            self._traps.append(trap := Trap(fault, marker, skip))
        return trap

    def spring(self, request):
        with self._lock:
            for trap in self._traps:
                if not trap.sprung.is_set() and trap.marker in request:
                    trap.skip -= 1
                    if trap.skip < 0:
                        trap.sprung.set()
                        return trap
        return None

    def cut_all(self):
        for session in list(self._sessions):
            _hang_up(session.client, session.server)

    def _accept(self):
        with suppress(OSError):
            while True:
                _in_background(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        try:
            session = _Session(self, client, socket.create_connection(self._target))
        except OSError:
            client.close()
            return
        self._sessions.add(session)
        session.run()
        self._sessions.discard(session)


@contextmanager
def far_away(url, round_trip_ms):
    """The URL of the same loopback database behind a proxy in its own process, which shares no GIL with ours."""
    command = [sys.executable, "-P", __file__, str(urlsplit(url).port), f"--round-trip-ms={round_trip_ms}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield with_port(url, int(process.stdout.readline()))
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description="Forward a loopback port, with a fixed added delay.")
    parser.add_argument("target_port", type=int)
    parser.add_argument("--round-trip-ms", type=float, default=0.0)
    arguments = parser.parse_args()
    with Proxy(arguments.target_port, arguments.round_trip_ms) as proxy:
        print(proxy.port, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
