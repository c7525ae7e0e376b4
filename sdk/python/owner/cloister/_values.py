from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, TypedDict

Pause = Literal["short", "long", "files"]
Sink = Literal["stdout", "stderr"]


class Settings(TypedDict, total=False):
    """What is particular to one new sandbox."""

    template: str
    env: Mapping[str, str]
    """It carries no tag."""
    params: Mapping[str, str]
    """For the policy's {task.NAME}."""
    vault: Mapping[str, tuple[str, str]]
    """A tag and a text for each name. The sandbox gets the tag only if it reads http://cloister/vault/NAME."""
    volumes: Sequence[str]
    """Each is at /work/volumes/NAME."""
    metadata: Mapping[str, str]
    timeout: int
    """Seconds until it is killed: 300."""
    pause_when_due: bool


class _FromJson:
    @classmethod
    def _of(cls, given: Mapping[str, Any]) -> Self:
        kind: Any = cls
        made: Self = kind(**{field.name: given.get(field.name) for field in fields(kind)})
        return made


@dataclass(frozen=True)
class About(_FromJson):
    id: str
    state: Literal["running", "halted", "paused"]
    template: str
    metadata: dict[str, str]
    volumes: list[str]
    started: str
    due: str
    processes_survive: bool | None
    """Whether they outlive the pause that it is in, or outlived its last one."""
    did: str
    measurement: str
    assurance: Literal["hardware", "simulated"]


@dataclass(frozen=True)
class File(_FromJson):
    path: str
    is_folder: bool
    size: int
    mode: int
    modified: int
    link: str | None


@dataclass(frozen=True)
class Completed:
    status: int
    stdout: bytes
    stderr: bytes

    @property
    def text(self) -> str:
        return self.stdout.decode(errors="replace")


@dataclass(frozen=True)
class Result(_FromJson):
    """Something that a cell returned, displayed or drew. Pictures are in base64."""

    is_main_result: bool
    text: str
    html: str | None
    markdown: str | None
    svg: str | None
    png: str | None
    jpeg: str | None
    pdf: str | None
    latex: str | None
    javascript: str | None
    json: Any
    data: dict[str, list[Any]] | None
    chart: dict[str, Any] | None


@dataclass(frozen=True)
class CellError(_FromJson):
    name: str
    value: str
    traceback: str


@dataclass(frozen=True)
class Execution:
    results: list[Result]
    stdout: str
    stderr: str
    error: CellError | None

    @property
    def text(self) -> str | None:
        """The value of the cell's last line."""
        return next((result.text for result in self.results if result.is_main_result), None)
