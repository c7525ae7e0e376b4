#!/usr/bin/env python3
"""Runs the `sh` blocks of the guides in one shell, and looks in each one's output for the `text` block that follows it.

An expected line must match a whole line of the output. `…` stands for anything, and a run of spaces for any other.
The program is $CLOISTER, or else the `cloister` on the PATH.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GUIDES = ["protect-an-agent.md", "two-owners.md", "audit-offline.md"]
# Enough for a first run, which builds the image.
SECONDS = 600


@dataclass
class Step:
    place: str
    commands: str
    expected: list[str]


def steps_of(guide: str) -> list[Step]:
    page = (ROOT / "docs/guides" / guide).read_text(encoding="utf-8")
    steps: list[Step] = []
    for block in re.finditer(r"^```(\w*)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        line = page.count("\n", 0, block.start()) + 1
        if block[1] == "sh" and block[2].strip():
            steps.append(Step(f"docs/guides/{guide}:{line}", block[2], []))
        elif block[1] == "text" and steps:
            steps[-1].expected += filter(str.strip, block[2].splitlines())
    return steps or sys.exit(f"docs/guides/{guide} has no commands")


def appears(expected: str, output: str) -> bool:
    pattern = ".*".join(map(re.escape, " ".join(expected.split()).split("…")))
    return any(re.fullmatch(pattern, " ".join(line.split())) for line in output.splitlines())


def run(script: str, cloister: str, folder: Path) -> int:
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "bin").mkdir()
    (folder / "bin/cloister").symlink_to(cloister)
    # A verifier or a master key of the user's must not be reached. Their cache of images is kept.
    inherited = {k: v for k, v in os.environ.items() if k == "CLOISTER_CACHE" or not k.startswith("CLOISTER_")}
    own = {"PATH": f"{folder}/bin:{os.environ['PATH']}", "TMPDIR": str(folder), "CLOISTER_HOME": f"{folder}/home"}
    shell = subprocess.Popen(
        ["bash", "-ec", script], cwd=folder, env=inherited | own, stdin=subprocess.DEVNULL, start_new_session=True
    )
    try:
        return shell.wait(SECONDS)
    except subprocess.TimeoutExpired:
        return 124
    finally:
        # The shell's group holds any server that a failed guide has left.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    cloister = shutil.which(os.environ.get("CLOISTER", "cloister")) or sys.exit("set CLOISTER to the cloister program")
    steps = [step for guide in GUIDES for step in steps_of(guide)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        logs = {Path(folder, f"{number}.log"): step for number, step in enumerate(steps)}
        script = "".join(f"exec > {shlex.quote(str(log))} 2>&1\n{step.commands}" for log, step in logs.items())
        finished = Path(folder, "finished")
        status = run(f"{script}touch {shlex.quote(str(finished))}", os.path.abspath(cloister), Path(folder))
        started = [(step, log.read_text("utf-8", "replace")) for log, step in logs.items() if log.exists()]
        for number, (step, output) in enumerate(started, 1):
            faults = [f"no line matches: {line}" for line in step.expected if not appears(line, output)]
            if number == len(started) and not finished.exists():
                faults.insert(0, f"the shell ended with status {status}")
            if faults:
                sys.exit("\n".join([*(f"{step.place}: {fault}" for fault in faults), "Its output was:", output]))
        if not finished.exists():
            sys.exit(f"the shell ended with status {status} before the first block")
    print(f"{len(GUIDES)} guides passed: {len(steps)} blocks, {sum(len(s.expected) for s in steps)} expected lines")


if __name__ == "__main__":
    main()
