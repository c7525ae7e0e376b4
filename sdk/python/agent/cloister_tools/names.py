"""The only ways in which a server's text gets into generated code: as a name, a literal, a docstring or a comment."""

import keyword
import re
from collections.abc import Collection, Iterable

# What generated modules mean by these must not change. Their other names start with an underscore.
RESERVED = frozenset("Any Literal NotRequired TypedDict UNSET bool dict float int list str".split())
_MAX_LENGTH = 80


def is_plain(name: str) -> bool:
    """ASCII only, because Python reads some different Unicode names as the same one."""
    return bool(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)) and not keyword.iskeyword(name)


def identifier(name: str, taken: Collection[str]) -> str:
    stem = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:_MAX_LENGTH]
    if not stem[:1].isalpha():
        stem = f"n{stem}" if stem else "unnamed"
    candidate, number = stem + "_" if keyword.iskeyword(stem) or stem in RESERVED else stem, 1
    while candidate in taken:
        number += 1
        candidate = f"{stem}_{number}"
    return candidate


def identifiers(names: Iterable[str]) -> dict[str, str]:
    """A different identifier for each name, whatever their order. A name that is fit to be one stays as it is."""
    ordered = sorted(set(names))
    chosen = {name: name for name in ordered if is_plain(name) and name not in RESERVED and len(name) <= _MAX_LENGTH}
    taken = set(chosen)
    for name in ordered:
        if name not in chosen:
            chosen[name] = identifier(name, taken)
            taken.add(chosen[name])
    return chosen


def literal(value: str | int | None) -> str:
    return repr(value)


def docstring(text: str) -> str:
    """Indented for a function's body."""
    # Python 3.13 does not compile a docstring with half of a surrogate pair, even escaped.
    text = text.encode(errors="replace").decode()
    escaped = re.sub(r'"(?="|\Z)', r'\\"', text.replace("\\", "\\\\"))
    first, *rest = map(_printable, escaped.split("\n"))
    lines = [first, *(f"    {line}" if line else "" for line in rest), *(["    "] if rest else [])]
    return '    """' + "\n".join(lines) + '"""'


def one_line(text: str, limit: int) -> str:
    return _printable(cut(" ".join(text.split()), limit))


def cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
