"""Attested sandboxes. This process is the owner's end of each channel, so it trusts neither the host nor a proxy."""

from ._async import AsyncClient, AsyncSandbox
from ._errors import CloisterError, Denied, NotFound, Paused, Refused, Withheld
from ._sync import Client, Sandbox
from ._values import About, CellError, Completed, Execution, File, Pause, Result, Settings

__all__ = [
    "About",
    "AsyncClient",
    "AsyncSandbox",
    "CellError",
    "Client",
    "CloisterError",
    "Completed",
    "Denied",
    "Execution",
    "File",
    "NotFound",
    "Pause",
    "Paused",
    "Refused",
    "Result",
    "Sandbox",
    "Settings",
    "Withheld",
]
