"""One context. Each line of its input is a cell, and each line of its output is about one, the last only its id."""

import ast
import inspect
import linecache
import os
import re
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from . import channel, results
from .turns import Turns


class Python:
    def __init__(self) -> None:
        # The cells' own module, so that what they define can be pickled. This one stays alive through its class.
        self.module = sys.modules["__main__"] = ModuleType("__main__")
        self.module.__dict__["display"] = results.display
        sys.path.insert(0, "")
        os.environ.setdefault("MPLBACKEND", "module://cloister_cells.figures")

    def run(self, code: str, name: str) -> None:
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
        tree = parse(code, name)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        try:
            self.evaluate(tree, name, "exec")
            value = self.evaluate(ast.Expression(last.value), name, "eval") if isinstance(last, ast.Expr) else None
            if value is not None and not code.rstrip().endswith(";"):
                self.module.__dict__["_"] = value
                results.show(value, is_main=True)
        finally:
            if figures := sys.modules.get("cloister_cells.figures"):
                figures.show()

    def evaluate(self, tree: ast.Module | ast.Expression, name: str, mode: str) -> Any:
        compiled = compile(tree, name, mode, flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(compiled, self.module.__dict__)
        if not compiled.co_flags & inspect.CO_COROUTINE:
            return value
        if not hasattr(self, "runner"):
            import asyncio

            self.runner = asyncio.Runner()
        return self.runner.run(value)


class Bash:
    def run(self, code: str, name: str) -> None:
        subprocess.run(["bash", "-c", code, name], check=True)


def parse(code: str, name: str) -> ast.Module:
    """As in a notebook, a line that starts with ! goes to the shell, and %matplotlib is not needed."""
    try:
        return ast.parse(code, name)
    except SyntaxError:
        code = re.sub(r"(?m)^(\s*)!(.*)$", lambda line: f"{line[1]}__import__('os').system({line[2]!r}) ; None", code)
    return ast.parse(re.sub(r"(?m)^%matplotlib\b.*$", "", code), name)


@contextmanager
def variables(given: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in given}
    os.environ.update(given)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def report(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in (__file__, ast.__file__):
        frames = frames.tb_next
    shown = "".join(traceback.format_exception(type(error), error, frames))
    channel.send("error", name=type(error).__name__, value=str(error), traceback=shown)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    turns = Turns(channel.take_over())
    language = Python() if sys.argv.pop() == "python" else Bash()
    for count, cell in enumerate(turns, start=1):
        with channel.cell(cell["id"]):
            try:
                with channel.interruptible():
                    turns.begin(cell["id"])
                    # Whoever has seen this can interrupt the cell.
                    channel.send("number_of_executions", execution_count=count)
                    with variables(cell["environment"] or {}):
                        language.run(cell["code"], f"<cell {count}>")
            except BaseException as error:
                report(error)


main()
