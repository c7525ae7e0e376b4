"""Runs pip so that no package's code runs, and so that installing writes only below the current folder."""

import importlib
import os
import runpy
import sys
from typing import Any

INSTALLS = sys.argv[1] == "install"
CHANGES = {"os.chmod", "os.mkdir", "os.remove"}
HERE = os.path.join(os.getcwd(), "")


def guard(event: str, arguments: tuple[Any, ...]) -> None:
    # Even when told to take only wheels, pip builds what is named by a URL.
    if event == "subprocess.Popen" and os.path.basename(arguments[0]) != "keyring":
        raise PermissionError("a package would have to be built from source, and no package's code runs on the builder")
    changes = event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if INSTALLS and changes and not isinstance(arguments[0], int):
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if path != os.devnull and not os.path.join(path, "").startswith(HERE):
            raise PermissionError(f"a wheel would write to {path!r}, outside the image")


def refuse_urls() -> None:
    """pip would fetch a dependency that a wheel names by its URL, from whatever address that is."""
    requirement = importlib.import_module("pip._internal.req.req_install").InstallRequirement
    make = requirement.__init__

    def checked(self: Any, *arguments: Any, **named: Any) -> None:
        make(self, *arguments, **named)
        if self.req is not None and self.req.url and isinstance(self.comes_from, requirement):
            raise PermissionError(f"a wheel names {self.req.name} by its URL, and packages come only from the index")

    requirement.__init__ = checked


if INSTALLS:
    # pip puts this in the first line of each command that it installs.
    sys.executable = "/usr/bin/python3"
sys.addaudithook(guard)
refuse_urls()
runpy.run_module("pip", run_name="__main__", alter_sys=True)
