"""Ranks tools for a query with BM25, over their names and over their descriptions."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from .catalog import Tool

# BM25's usual constants.
_SATURATION, _LENGTH_EFFECT = 1.2, 0.75
_MAX_TEXT = 8000
_FILLERS = frozenset(
    "a an and are as at be by can do for from how i in is it its me my of on or our please that the their them this to "
    "us want we what which with you your".split()
)
# Tools' authors pick one verb of each group, and a query as often has another. Those count for half.
_ALIKE = [
    "get fetch look lookup read retrieve show view",
    "search find look lookup query list",
    "create add make new open post",
    "update change edit modify set",
    "delete remove erase drop",
    "send post",
]


def rank(query: str, tools: Sequence[Tool]) -> list[Tool]:
    """The tools that share a word with the query, best first."""
    # Scored apart, so that a long description does not dilute a name that fits.
    titles = [Counter(_words(f"{tool.server} {tool.name}")) for tool in tools]
    bodies = [Counter(_words(tool.description) + _words(_parameters(tool))) for tool in tools]
    scores = [0.0] * len(tools)
    for documents, importance in (titles, 2), (bodies, 1):
        for asked in dict.fromkeys(_words(query)):
            alike = {word: 0.5 for group in map(_words, _ALIKE) if asked in group for word in group} | {asked: 1}
            columns = [[weight * score for score in _bm25(word, documents)] for word, weight in alike.items()]
            # A word counts once, however many of its like a tool has.
            scores = [score + importance * max(row) for score, *row in zip(scores, *columns, strict=True)]
    best = sorted(range(len(tools)), key=lambda index: (-scores[index], tools[index].path))
    return [tools[index] for index in best if scores[index] > 0]


def _bm25(word: str, documents: list[Counter[str]]) -> list[float]:
    if not (holders := sum(word in document for document in documents)):
        return [0.0] * len(documents)
    rarity = math.log(1 + (len(documents) - holders + 0.5) / (holders + 0.5))
    lengths = [document.total() for document in documents]
    mean_length = sum(lengths) / len(lengths)
    dampings = (_SATURATION * (1 - _LENGTH_EFFECT + _LENGTH_EFFECT * length / mean_length) for length in lengths)
    counts = (document[word] for document in documents)
    return [rarity * count / (count + damping) for count, damping in zip(counts, dampings, strict=True)]


def _parameters(tool: Tool) -> str:
    schema = tool.definition.get("inputSchema")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return " ".join(properties) if isinstance(properties, dict) else ""


def _words(text: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", text[:_MAX_TEXT])
    return [_stem(word) for word in re.findall(r"[^\W_]+", spaced.casefold()) if word not in _FILLERS]


def _stem(word: str) -> str:
    """Enough for English plurals and verbs: create, creates, created and creating all give `creat`."""
    word = re.sub(r"(?<=..)ie[sd]$", "y", word)
    word = re.sub(r"(?<=..[^su])s$", "", word)
    return re.sub(r"(?<=..)(.)\1$", r"\1", re.sub(r"(?<=...)(ing|ed|e)$", "", word))
