"""The cells that wait for their turn. A line `{"give_up": ID}` stops that cell, and no other."""

import json
import queue
import signal
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO


class Turns:
    def __init__(self, lines: BinaryIO) -> None:
        self._waiting: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._given_up: set[str] = set()
        self._current: str | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self._read, args=(lines,), daemon=True).start()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while (cell := self._waiting.get()) is not None:
            yield cell
            with self._lock:
                self._current = None

    def begin(self, name: str) -> None:
        """Call this once the cell can be interrupted."""
        with self._lock:
            if name in self._given_up:
                self._given_up.remove(name)
                raise KeyboardInterrupt
            self._current = name

    def _read(self, lines: BinaryIO) -> None:
        try:
            for said in map(json.loads, lines):
                if "give_up" in said:
                    self._give_up(said["give_up"])
                else:
                    self._waiting.put(said)
        finally:
            self._waiting.put(None)

    def _give_up(self, name: str) -> None:
        with self._lock:
            if name == self._current:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            else:
                self._given_up.add(name)
