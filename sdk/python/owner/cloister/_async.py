"""All of the logic. The blocking classes run these same coroutines, which then never suspend."""

import asyncio
import atexit
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, Unpack

from . import _native
from ._errors import KINDS, CloisterError, Withheld
from ._values import About, CellError, Completed, Execution, File, Pause, Result, Settings, Sink

StrPath = str | os.PathLike[str]
INPUT = "task.input"
SIGKILL = 9
MAX_OUTPUT = 256 << 20
NAMES = {"env": "environment", "params": "parameters", "timeout": "seconds", "pause_when_due": "pauses_when_due"}

atexit.register(_native.leave)


class AsyncClient:
    """One owner's sandboxes under one policy. Those that are running end when it is closed.

    With no policy they reach nobody. Each secret comes from the variable of its name, or else from the verifier. The
    profile is that of CLOISTER_PROFILE, or else the one that `cloister dev` has written.
    """

    _blocks = False

    def __init__(
        self,
        policy: StrPath | None = None,
        *,
        code: StrPath | None = None,
        secrets: Sequence[str] = (),
        simulate: bool = False,
        profile: StrPath | None = None,
    ) -> None:
        self._connecting = _begin(_native.connect, profile or _usual_profile(), policy, code, [*secrets], simulate)

    async def create(self, **settings: Unpack[Settings]) -> "AsyncSandbox":
        """Nothing is sent before the sandbox's evidence has been accepted."""
        wish = {NAMES.get(name, name): value for name, value in settings.items()}
        return AsyncSandbox(self, (await self._perform({"create": wish}))["id"])

    async def resume(self, id: str, timeout: int | None = None) -> "AsyncSandbox":
        """Any process with the same home, policy and code can resume a paused sandbox, once."""
        await self._perform({"resume": {"id": id, "seconds": timeout}})
        return AsyncSandbox(self, id)

    async def sandboxes(self) -> list[About]:
        return [About._of(about) for about in await self._perform("list")]

    async def volumes(self) -> list[str]:
        return [item["kept"]["volume"] for item in await self._perform("volumes")]

    async def remove_volume(self, name: str) -> None:
        await self._perform({"remove_volume": {"name": name}})

    async def close(self) -> None:
        await self._wait(_begin((await self._connection()).close))

    async def __aenter__(self) -> Self:
        await self._connection()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _connection(self) -> _native.Connection:
        connection: _native.Connection = await self._wait(self._connecting)
        return connection

    async def _perform(self, request: object) -> Any:
        return json.loads(await self._wait(_begin((await self._connection()).perform, _json(request))))

    async def _wait(self, future: Future[Any], timeout: float | None = None) -> Any:
        if self._blocks:
            failure, value = future.result(timeout)
        else:
            failure, value = await asyncio.wait_for(asyncio.wrap_future(future), timeout)
        if failure:
            raise KINDS.get(failure, CloisterError)(value)
        return value


class AsyncSandbox:
    def __init__(self, client: AsyncClient, id: str) -> None:
        self._client, self.id = client, id

    async def about(self) -> About:
        return About._of(await self._change("about"))

    async def write(self, path: str, data: str | bytes, tag: str | None = None) -> None:
        """The sandbox has the tag from now on. If "caller" may not have it, nothing is told of how the writing went."""
        data = _bytes(data)
        with suppress(Withheld):
            await self._ask({"write": {"path": path, "size": len(data)}}, _of_input(tag), data)

    async def read(self, path: str) -> bytes:
        return b"".join(data for _, data in await self._ask({"read": {"path": path}}))

    async def files(self, path: str = ".", depth: int = 1) -> list[File]:
        answers = await self._ask({"list": {"path": path, "depth": depth}})
        return [File._of(answer["file"]) for answer, _ in answers if "file" in answer]

    async def remove(self, path: str) -> None:
        await self._ask({"remove": {"path": path}})

    async def run(
        self,
        command: str | Sequence[str],
        *,
        input: str | bytes = b"",
        tag: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        timeout: float | None = None,
        on_output: Callable[[Sink, bytes], None] | None = None,
    ) -> Completed:
        """A string is a line for bash. The tag is the input's, and the command and its variables carry none."""
        words = ["bash", "-c", command] if isinstance(command, str) else [*command]
        given = _bytes(input)
        start = {"words": words, "environment": env or {}, "folder": cwd, "input_size": len(given)}
        deadline = None if timeout is None else time.monotonic() + timeout
        stream = await self._give({"start": start}, _of_input(tag) if given else None, given)
        output: dict[Sink, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}
        pid = None
        try:
            while True:
                answer, data = await self._next(stream, deadline and max(deadline - time.monotonic(), 0))
                if "started" in answer:
                    pid = answer["started"]["pid"]
                elif "output" in answer:
                    sink: Sink = "stderr" if answer["output"]["sink"] == "stderr" else "stdout"
                    output[sink] += data
                    if on_output:
                        on_output(sink, data)
                    if len(output[sink]) > MAX_OUTPUT:
                        raise CloisterError(f"the command printed over {MAX_OUTPUT >> 20} MiB; write that to a file")
                else:
                    return Completed(answer["exited"]["status"], bytes(output["stdout"]), bytes(output["stderr"]))
        except (TimeoutError, CloisterError, KeyboardInterrupt, asyncio.CancelledError) as error:
            if pid is not None and not isinstance(error, Withheld):
                with suppress(CloisterError):
                    await self._ask({"signal": {"pid": pid, "signal": SIGKILL}})
            raise

    async def run_code(
        self, code: str, *, tag: str | None = None, env: Mapping[str, str] | None = None, timeout: float | None = None
    ) -> Execution:
        """Python, with its variables kept from one call to the next. It is interrupted if its caller gives up."""
        connection, cell = await self._client._connection(), _json({"code": code, "env_vars": env})
        future = _future()
        work = connection.run_cell(future, self.id, cell, tag)
        try:
            said = await self._client._wait(future, timeout)
        except TimeoutError:
            raise TimeoutError(f"the code was interrupted after {timeout} seconds") from None
        finally:
            work.abort()
        lines: dict[str, list[Any]] = {"result": [], "stdout": [], "stderr": [], "error": []}
        for line in map(json.loads, said):
            lines.get(line.get("type"), []).append(line)
        stdout, stderr = ("".join(line["text"] for line in lines[kind]) for kind in ("stdout", "stderr"))
        error = next(map(CellError._of, lines["error"]), None)
        return Execution([Result._of(line) for line in lines["result"]], stdout, stderr, error)

    async def pause(self, how: Pause = "long") -> About:
        """`processes_survive` says whether more than its files, label and handles was kept."""
        return About._of(await self._change("pause", how=how))

    async def resume(self, timeout: int | None = None) -> About:
        return About._of(await self._change("resume", seconds=timeout))

    async def fork(self, count: int = 1, timeout: int | None = None) -> list["AsyncSandbox"]:
        """Each copy has this one's label, and a key of its own."""
        return [AsyncSandbox(self._client, it["id"]) for it in await self._change("fork", count=count, seconds=timeout)]

    async def save(self) -> None:
        """Writes its volumes to disk now, as pausing and killing it do."""
        await self._change("save")

    async def set_timeout(self, seconds: int) -> None:
        await self._change("set_timeout", seconds=seconds)

    async def kill(self) -> None:
        await self._change("kill")

    async def _change(self, name: str, **more: object) -> Any:
        return await self._client._perform({name: {"id": self.id, **more}})

    async def _give(self, order: object, tag: str | None = None, data: bytes = b"") -> _native.Stream:
        give = (await self._client._connection()).give
        stream: _native.Stream = await self._client._wait(_begin(give, self.id, _json(order), tag, data))
        return stream

    async def _next(self, stream: _native.Stream, timeout: float | None = None) -> tuple[Any, bytes]:
        answer, data = await self._client._wait(_begin(stream.next), timeout) or ('"done"', b"")
        return json.loads(answer), data

    async def _ask(self, order: object, tag: str | None = None, data: bytes = b"") -> list[tuple[Any, bytes]]:
        stream, answers = await self._give(order, tag, data), []
        while (answer := await self._next(stream))[0] != "done":
            answers.append(answer)
        return answers


def _future() -> Future[Any]:
    future: Future[Any] = Future()
    # So that a caller who gives up cannot cancel what another thread will complete.
    future.set_running_or_notify_cancel()
    return future


def _begin(call: Callable[..., _native.Work], *arguments: object) -> Future[Any]:
    future = _future()
    call(future, *arguments)
    return future


def _of_input(tag: str | None) -> str:
    return INPUT if tag is None else tag


def _bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data


def _json(value: object) -> str:
    return json.dumps(value, default=lambda it: dict(it) if isinstance(it, Mapping) else [*it])


def _usual_profile() -> StrPath:
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    home = Path(os.environ.get("CLOISTER_HOME") or data / "cloister")
    return os.environ.get("CLOISTER_PROFILE") or home / "dev/profile.json"
