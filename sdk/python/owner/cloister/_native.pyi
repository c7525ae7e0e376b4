from concurrent.futures import Future
from os import PathLike
from typing import Any

def connect(
    future: Future[Any],
    profile: str | PathLike[str],
    policy: str | PathLike[str] | None,
    code: str | PathLike[str] | None,
    secrets: list[str],
    simulate: bool,
) -> Work: ...

class Connection:
    def perform(self, future: Future[Any], request: str) -> Work: ...
    def give(self, future: Future[Any], id: str, order: str, tag: str | None, bytes: bytes) -> Work: ...
    def run_cell(self, future: Future[Any], id: str, cell: str, tag: str | None) -> Work: ...
    def close(self, future: Future[Any]) -> Work: ...

class Stream:
    def next(self, future: Future[Any]) -> Work: ...

class Work:
    def abort(self) -> None: ...
