"""What the revisions of MCP call things, and the headers that the stateless one mirrors from a request's body."""

import base64
import json
import re
from typing import Any

STATELESS = "2026-07-28"
WITH_HANDSHAKE = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
META = "io.modelcontextprotocol/"
IDENTITY = {"name": "cloister-tools", "version": "1"}

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
NO_SUCH_METHOD = -32601
INVALID_PARAMS = -32602
HEADER_MISMATCH = -32020
UNSUPPORTED_REVISION = -32022

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def header_value(text: str) -> str:
    if text.isascii() and text.isprintable() and text == text.strip() and not text.startswith("=?base64?"):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="


def argument_headers(schema: Any, value: Any) -> dict[str, str]:
    """A header for each argument, at any depth, whose schema asks for one."""
    headers: dict[str, str] = {}
    if not isinstance(schema, dict):
        return headers
    if isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
        for key, inner in value.items():
            headers |= argument_headers(properties.get(key), inner)
    elif isinstance(value, str | int | float) and isinstance(name := schema.get("x-mcp-header"), str):
        if _HEADER_NAME.fullmatch(name):
            headers[f"Mcp-Param-{name}"] = header_value(value if isinstance(value, str) else json.dumps(value))
    return headers
