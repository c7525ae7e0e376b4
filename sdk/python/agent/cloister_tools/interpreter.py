"""Runs code in a process that lasts from call to call, and that can be ended if the code will not stop."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

MAX_OUTPUT_BYTES = 20_000
# How long after its time limit the code has to react to it.
GRACE_SECONDS = 2.0
_PIPE_BYTES = 1 << 20


class _Output:
    """Keeps the start, and the end, where a traceback is."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self._dropped = 0

    def add(self, chunk: bytes) -> None:
        self._kept += chunk
        excess = max(len(self._kept) - MAX_OUTPUT_BYTES, 0)
        del self._kept[MAX_OUTPUT_BYTES // 2 : MAX_OUTPUT_BYTES // 2 + excess]
        self._dropped += excess

    def text(self) -> str:
        gap = f"\n[{self._dropped} bytes cut. Print less.]\n".encode() if self._dropped else b""
        return (self._kept[: MAX_OUTPUT_BYTES // 2] + gap + self._kept[MAX_OUTPUT_BYTES // 2 :]).decode(
            errors="replace"
        )


class _Worker:
    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair()
        self._printed, self._printing = os.pipe()
        os.set_blocking(self._printed, False)
        start = (
            f"import sys; sys.path.insert(0, {str(Path(__file__).parent.parent)!r}); import {__package__}.worker as w"
        )
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-X", "utf8", "-c", f"{start}; w.main()", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._printing,
                stderr=self._printing,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def run(self, code: str, seconds: float, output: _Output) -> bool:
        """Whether the code succeeded. Raises TimeoutError or ConnectionError if this worker is of no more use."""
        deadline = time.monotonic() + seconds + GRACE_SECONDS
        self._channel.settimeout(seconds + GRACE_SECONDS)
        self._channel.sendall(json.dumps({"code": code, "seconds": seconds}).encode() + b"\n")
        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        poll.register(self._printed, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0:
            ready = dict(poll.poll(left * 1000))
            with suppress(BlockingIOError):
                output.add(os.read(self._printed, _PIPE_BYTES))
            if self._channel.fileno() in ready:
                if not (verdict := self._channel.recv(1)):
                    raise ConnectionError
                return verdict == b"1"
        raise TimeoutError

    def end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._channel.close()
        os.close(self._printed)
        os.close(self._printing)


class Interpreter:
    def __init__(self) -> None:
        self._worker: _Worker | None = None
        self._turn = threading.Lock()

    def execute(self, code: str, seconds: float) -> tuple[str, bool]:
        """What the code printed, and whether it succeeded. Calls take turns."""
        output = _Output()
        with self._turn:
            worker = self._worker = self._worker or _Worker()
            try:
                succeeded = worker.run(code, seconds, output)
                return output.text(), succeeded
            except (TimeoutError, ConnectionError) as failure:
                self._worker = None
                worker.end()
                late = isinstance(failure, TimeoutError)
        cause = f"did not stop after {seconds:g} s" if late else f"ended with status {worker.process.returncode}"
        return f"{output.text()}\n[Python {cause}. Its variables are lost; the next call starts afresh.]", False
