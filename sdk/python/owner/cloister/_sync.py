"""The same classes for callers with no event loop. The async ones describe each method."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack

from ._async import AsyncClient, AsyncSandbox, StrPath
from ._values import About, Completed, Execution, File, Pause, Settings, Sink

T = TypeVar("T")


class Client:
    __doc__ = AsyncClient.__doc__

    def __init__(
        self,
        policy: StrPath | None = None,
        *,
        code: StrPath | None = None,
        secrets: Sequence[str] = (),
        simulate: bool = False,
        profile: StrPath | None = None,
    ) -> None:
        self._inner = AsyncClient(policy, code=code, secrets=secrets, simulate=simulate, profile=profile)
        self._inner._blocks = True
        _finish(self._inner._connection())

    def create(self, **settings: Unpack[Settings]) -> "Sandbox":
        return Sandbox(_finish(self._inner.create(**settings)))

    def resume(self, id: str, timeout: int | None = None) -> "Sandbox":
        return Sandbox(_finish(self._inner.resume(id, timeout)))

    def sandboxes(self) -> list[About]:
        return _finish(self._inner.sandboxes())

    def volumes(self) -> list[str]:
        return _finish(self._inner.volumes())

    def remove_volume(self, name: str) -> None:
        _finish(self._inner.remove_volume(name))

    def close(self) -> None:
        _finish(self._inner.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Sandbox:
    def __init__(self, inner: AsyncSandbox) -> None:
        self._inner, self.id = inner, inner.id

    def about(self) -> About:
        return _finish(self._inner.about())

    def write(self, path: str, data: str | bytes, tag: str | None = None) -> None:
        _finish(self._inner.write(path, data, tag))

    def read(self, path: str) -> bytes:
        return _finish(self._inner.read(path))

    def files(self, path: str = ".", depth: int = 1) -> list[File]:
        return _finish(self._inner.files(path, depth))

    def remove(self, path: str) -> None:
        _finish(self._inner.remove(path))

    def run(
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
        return _finish(
            self._inner.run(command, input=input, tag=tag, env=env, cwd=cwd, timeout=timeout, on_output=on_output)
        )

    def run_code(
        self, code: str, *, tag: str | None = None, env: Mapping[str, str] | None = None, timeout: float | None = None
    ) -> Execution:
        return _finish(self._inner.run_code(code, tag=tag, env=env, timeout=timeout))

    def pause(self, how: Pause = "long") -> About:
        return _finish(self._inner.pause(how))

    def resume(self, timeout: int | None = None) -> About:
        return _finish(self._inner.resume(timeout))

    def fork(self, count: int = 1, timeout: int | None = None) -> list["Sandbox"]:
        return [Sandbox(copy) for copy in _finish(self._inner.fork(count, timeout))]

    def save(self) -> None:
        _finish(self._inner.save())

    def set_timeout(self, seconds: int) -> None:
        _finish(self._inner.set_timeout(seconds))

    def kill(self) -> None:
        _finish(self._inner.kill())


def _finish(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as finished:
        value: T = finished.value
        return value
    raise AssertionError("a blocking client waited for an event loop")
