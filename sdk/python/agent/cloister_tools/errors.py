"""How a call fails, apart from the policy's refusal, which is `cloister_agent.Denied`."""

from typing import Any

from cloister_agent import Denied


class ToolError(Exception):
    """The tool ran and reported a failure. `result` is all that it sent."""

    def __init__(self, message: str, result: dict[str, Any]) -> None:
        super().__init__(message)
        self.result = result


class ServerError(Exception):
    """The server could not be reached, did not speak MCP, or rejected the request."""


class Rejected(ServerError):
    """It answered with an HTTP status of failure, or with the JSON-RPC error `code`."""

    def __init__(self, message: str, status: int, code: object = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def raise_if_denied(holder: object, key: str) -> None:
    """Raises `Denied` if `holder[key]` has the terms of a refusal."""
    if isinstance(holder, dict) and isinstance(terms := holder.get(key), dict):
        raise Denied(terms.get("tag"), terms.get("party"), terms.get("reason", ""))
