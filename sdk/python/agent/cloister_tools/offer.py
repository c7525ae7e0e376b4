"""An MCP server of two tools, `search` and `execute`, which stand for all the others. It keeps no sessions."""

from typing import Any

from cloister_agent import Denied

from . import finding, revisions
from .errors import ServerError
from .interpreter import MAX_OUTPUT_BYTES, Interpreter

DEFAULT_SECONDS, MAX_SECONDS = 60, 900
TOOLS = [
    {
        "name": "search",
        "description": "Find tools by keywords or exact names. Read their definitions, then call them with execute.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "query": {"type": "string"},
                "detail": {"type": "string", "enum": list(finding.DEFAULT_LIMITS), "default": "summaries"},
                "limit": {"type": "integer"},
            },
            "required": ["query"],
        },
    },
    {
        "name": "execute",
        "description": "Run Python. Tools are functions: from tools.SERVER import TOOL. Variables are kept between "
        f"calls. Returns what is printed, cut to {MAX_OUTPUT_BYTES} bytes.",
        "inputSchema": {
            "type": "object",
            "properties": {"code": {"type": "string"}, "seconds": {"type": "number", "default": DEFAULT_SECONDS}},
            "required": ["code"],
        },
    },
]
_CAPABILITIES: dict[str, Any] = {"tools": {}}
_CACHING = {"ttlMs": 3_600_000, "cacheScope": "private"}


class _Refusal(Exception):
    """Its arguments are those of `error`, after the id."""


def error(request_id: object, code: int, message: str, data: object = None) -> dict[str, Any]:
    details = {"code": code, "message": message, **({} if data is None else {"data": data})}
    return {"jsonrpc": "2.0", "id": request_id, "error": details}


class Offer:
    def __init__(self) -> None:
        self._interpreter = Interpreter()

    def answer(self, message: object) -> dict[str, Any] | None:
        """None for a notification or a response."""
        if not isinstance(message, dict) or not message.keys() & {"method", "result", "error"}:
            return error(None, revisions.INVALID_REQUEST, "Send one JSON-RPC message, as an object.")
        if "id" not in message or "method" not in message:
            return None
        try:
            result = self._perform(message["method"], message.get("params") or {})
        except _Refusal as refusal:
            return error(message["id"], *refusal.args)
        return {"jsonrpc": "2.0", "id": message["id"], "result": result}

    def _perform(self, method: object, params: object) -> dict[str, Any]:
        if not isinstance(params, dict) or not isinstance(meta := params.get("_meta") or {}, dict):
            raise _Refusal(revisions.INVALID_PARAMS, "params and its _meta are objects.")
        if method == "initialize":
            asked = params.get("protocolVersion")
            agreed = asked if asked in revisions.WITH_HANDSHAKE else revisions.WITH_HANDSHAKE[0]
            return {"protocolVersion": agreed, "capabilities": _CAPABILITIES, "serverInfo": revisions.IDENTITY}

        supported = [revisions.STATELESS, *revisions.WITH_HANDSHAKE]
        revision = meta.get(revisions.META + "protocolVersion")
        if revision is not None and revision not in supported:
            data = {"supported": supported, "requested": revision}
            raise _Refusal(revisions.UNSUPPORTED_REVISION, "Use one of the supported revisions.", data)
        stateless = revision == revisions.STATELESS or method == "server/discover"
        result: dict[str, Any]
        match method:
            case "server/discover":
                result = {"supportedVersions": supported, "capabilities": _CAPABILITIES, **_CACHING}
            case "ping":
                result = {}
            case "tools/list":
                result = {"tools": TOOLS, **(_CACHING if stateless else {})}
            case "tools/call":
                text, succeeded = self._call(params.get("name"), params.get("arguments") or {})
                result = {"content": [{"type": "text", "text": text}], "isError": not succeeded}
            case _:
                raise _Refusal(revisions.NO_SUCH_METHOD, f"There is no method {method!r}. This server has only tools.")
        if stateless:
            result |= {"resultType": "complete", "_meta": {revisions.META + "serverInfo": revisions.IDENTITY}}
        return result

    def _call(self, tool: object, arguments: object) -> tuple[str, bool]:
        """Wrong arguments are the tool's failure, not the protocol's, so that the model gets to see why."""
        if tool not in ("search", "execute") or not isinstance(arguments, dict):
            raise _Refusal(revisions.INVALID_PARAMS, "Call search or execute, with an object of arguments.")
        given = {name: value for name, value in arguments.items() if value is not None}
        try:
            return (_search(given), True) if tool == "search" else self._execute(given)
        except (Denied, ServerError, ValueError, OSError) as failure:
            return str(failure), False

    def _execute(self, arguments: dict[str, Any]) -> tuple[str, bool]:
        code, seconds = arguments.get("code"), arguments.get("seconds", DEFAULT_SECONDS)
        if not isinstance(code, str) or not isinstance(seconds, int | float) or not 0 < seconds <= MAX_SECONDS:
            raise ValueError(f"Give code as a string, and seconds as a number above 0 and up to {MAX_SECONDS}.")
        text, succeeded = self._interpreter.execute(code, seconds)
        return text or "[Nothing was printed.]", succeeded


def _search(arguments: dict[str, Any]) -> str:
    query, detail, limit = arguments.get("query"), arguments.get("detail", "summaries"), arguments.get("limit")
    if not isinstance(query, str) or isinstance(detail, list | dict) or not isinstance(limit, int | None):
        raise ValueError("Give query and detail as strings, and limit as a whole number.")
    return finding.search(query, detail, limit)
