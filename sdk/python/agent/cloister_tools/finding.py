"""Finds tools, and words the answer for a model, which pays for each token of it."""

import re
from collections import Counter
from typing import Literal

from . import catalog, modules, names, ranking
from .catalog import Tool

Detail = Literal["names", "summaries", "definitions"]
DEFAULT_LIMITS: dict[Detail, int] = {"names": 20, "summaries": 5, "definitions": 3}


def search(query: str, detail: Detail = "summaries", limit: int | None = None) -> str:
    """The best tools for some words, as text.

    A query that is only names, as in `crm.get_customer mail.send`, gives just those. An empty one gives the servers.
    """
    if detail not in DEFAULT_LIMITS:
        raise ValueError(f"detail is one of {', '.join(DEFAULT_LIMITS)}, not {detail!r}")
    if limit is not None and limit < 1:
        raise ValueError(f"limit is at least 1, not {limit}")
    tools, failures = catalog.list_tools()
    if query.strip():
        found = _named(query, tools) or ranking.rank(query, tools)[: limit or DEFAULT_LIMITS[detail]]
        lines = [_describe(tool, detail) for tool in found] or ["No tool matches. An empty query lists the servers."]
    else:
        counts = Counter(tool.module for tool in tools)
        lines = [f"{module}: {count} tools" for module, count in counts.items()] or ["There are no tools."]
    lines += [f"# {server} is unavailable: {names.one_line(reason, 300)}" for server, reason in failures.items()]
    return ("\n\n" if detail == "definitions" else "\n").join(lines)


def _named(query: str, tools: list[Tool]) -> list[Tool]:
    by_path = {tool.path: tool for tool in tools}
    paths = dict.fromkeys(word.removeprefix(f"{modules.PACKAGE}.") for word in query.replace(",", " ").split())
    return [by_path[path] for path in paths] if paths.keys() <= by_path.keys() else []


def _describe(tool: Tool, detail: Detail) -> str:
    if detail == "definitions":
        return f"# from {modules.PACKAGE}.{tool.module} import {tool.function}\n{modules.declaration(tool)}"
    if detail == "names" or not tool.description:
        return tool.path
    first_sentence = re.split(r"(?<=[.!?])\s+(?=[A-Z])|\n\s*\n", tool.description[:1000], maxsplit=1)[0]
    return f"{tool.path}: {names.one_line(first_sentence, 160)}"
