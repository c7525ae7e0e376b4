"""The process in which `execute` runs code. It takes orders on the socket whose number is its argument."""

import itertools
import json
import linecache
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from types import ModuleType
from typing import NoReturn


class TimeLimit(BaseException):
    """Not an Exception, so that `except Exception` in a loop does not swallow it."""


def _run(code: str, file: str, seconds: float, module: ModuleType) -> bool:
    def interrupt(*_: object) -> NoReturn:
        raise TimeLimit(f"stopped after {seconds:g} s. Variables are kept. Do less in one call, or give more seconds.")

    linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
    signal.signal(signal.SIGALRM, interrupt)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            exec(compile(code, file, "exec"), vars(module))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except BaseException as failure:
        if isinstance(failure, SystemExit) and not failure.code:
            return True
        report = traceback.TracebackException.from_exception(failure)
        # The frames of this package would cost tokens and tell the code's author nothing.
        hidden = (os.path.dirname(__file__), "<generated>")
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
        print("".join(report.format()), end="", file=sys.__stderr__)
        return False
    return True


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv.pop()))
    channel.set_inheritable(False)
    # As the real __main__, so that dataclasses and pickle find what the code defines.
    module = sys.modules["__main__"] = ModuleType("__main__")
    numbers, process = itertools.count(1), os.getpid()
    for line in channel.makefile():
        order = json.loads(line)
        succeeded = _run(order["code"], f"<call {next(numbers)}>", order["seconds"], module)
        if os.getpid() != process:
            os._exit(0)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        channel.sendall(b"1" if succeeded else b"0")
