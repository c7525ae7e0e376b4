"""Turns the result of a `tools/call` into what a Python function returns or raises."""

import json
from typing import Any, NoReturn

from cloister_agent import Handle

from .errors import ToolError, raise_if_denied


def unwrap(result: dict[str, Any]) -> Any:
    meta = result.get("_meta")
    raise_if_denied(meta, "cloister/denied")
    if isinstance(meta, dict) and isinstance(handle := meta.get("cloister/reply"), str):
        return Handle(handle)

    blocks = result["content"] if isinstance(result.get("content"), list) else []
    texts = [block["text"] for block in blocks if _is_text(block)]
    if result.get("isError"):
        raise ToolError("\n".join(texts) or "The tool failed without a message; see this error's `result`.", result)
    if result.get("structuredContent") is not None:
        return result["structuredContent"]
    if not texts or len(texts) < len(blocks):
        return blocks
    try:
        values = [json.loads(text, parse_constant=_not_json) for text in texts]
    except (ValueError, RecursionError):
        return "\n".join(texts)
    # Servers send a list as one block for each item.
    return values[0] if len(values) == 1 else values


def _is_text(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") == "text" and isinstance(block.get("text"), str)


def _not_json(word: str) -> NoReturn:
    """Python would read the words NaN and Infinity as numbers."""
    raise ValueError(word)
