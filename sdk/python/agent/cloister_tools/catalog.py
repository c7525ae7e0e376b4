"""The servers that the gateway offers, and their tools. A server is asked only when something needs it."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from cloister_agent import Denied

from . import names, results
from .client import LIST_SECONDS, Client
from .errors import ServerError, raise_if_denied
from .transport import Endpoint


class _Unset:
    def __repr__(self) -> str:
        return "UNSET"


UNSET: Any = _Unset()
"""The default of an optional parameter. It is left out of the call, whereas None is sent as null."""


@dataclass(frozen=True)
class Tool:
    server: str
    definition: dict[str, Any]
    module: str
    function: str

    @property
    def name(self) -> str:
        return str(self.definition["name"])

    @property
    def path(self) -> str:
        """Where it is under `tools`."""
        return f"{self.module}.{self.function}"

    @property
    def description(self) -> str:
        texts = (self.definition.get(key) for key in ("description", "title"))
        return next((text.strip() for text in texts if isinstance(text, str) and text.strip()), "")


def call(server: str, tool: str, arguments: dict[str, Any]) -> Any:
    """Calls a tool by the names that MCP has for it and its arguments."""
    if server not in clients():
        raise ServerError(f"There is no server {server!r}. The policy offers: {', '.join(clients()) or 'none'}.")
    given = {name: value for name, value in arguments.items() if value is not UNSET}
    return results.unwrap(clients()[server].call(tool, given))


def list_tools() -> tuple[list[Tool], dict[str, str]]:
    """The tools of every server that answers, and what went wrong with each of the others."""
    listings = survey()
    failures = {server: str(listing) for server, listing in listings.items() if isinstance(listing, Exception)}
    return [tool for server in listings if server not in failures for tool in tools_of(server)], failures


def tools_of(server: str) -> list[Tool]:
    definitions = clients()[server].definitions()
    module = names.identifiers(clients())[server]
    functions = names.identifiers(definition["name"] for definition in definitions)
    return [Tool(server, definition, module, functions[definition["name"]]) for definition in definitions]


def servers_by_module() -> dict[str, str]:
    return {module: server for server, module in names.identifiers(clients()).items()}


def survey() -> dict[str, list[dict[str, Any]] | Exception]:
    """Asks the servers side by side, so that those that hang cost one wait between them."""

    def attempt(client: Client) -> list[dict[str, Any]] | Exception:
        try:
            return client.definitions()
        except (Denied, ServerError) as failure:
            return failure

    with ThreadPoolExecutor(32) as pool:
        return dict(zip(clients(), pool.map(attempt, clients().values()), strict=True))


@functools.cache
def clients() -> dict[str, Client]:
    gateway = Endpoint(os.environ.get("CLOISTER_MCP_URL", "http://cloister/mcp"))
    with gateway.exchange(None, {}, LIST_SECONDS) as reply:
        answer: Any = next(reply.messages(), None)
    gateway.close()
    raise_if_denied(answer, "denied")
    try:
        return {name: Client(entry["url"]) for name, entry in answer["mcpServers"].items()}
    except (AttributeError, KeyError, TypeError):
        problem = f"{gateway.url} gave no list of servers (HTTP {reply.status})"
        raise ServerError(f"{problem}. Run this in a sandbox, or correct CLOISTER_MCP_URL.") from None
