"""Translates JSON Schema into Python's types. Whatever is malformed, too deep or too large becomes `Any`."""

import json
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from . import names

MAX_DEPTH = 16
MAX_FIELDS = 200
MAX_CHOICES = 100
MAX_TYPES = 2000
_MAX_ANNOTATION = 4000
_MAX_NOTE = 1000
_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
# No Python type says these, so the notes do.
_CONSTRAINTS = "default format pattern minimum maximum minLength maxLength minItems maxItems".split()


@dataclass(frozen=True)
class Field:
    key: str
    annotation: str
    required: bool
    note: str


class Translator:
    """For one tool. `classes` gathers the source of the TypedDicts that its annotations name."""

    def __init__(self, function: str) -> None:
        self.classes: list[str] = []
        self._taken = {function}
        self._unfinished: set[str] = set()
        # By a schema's identity, so that all references to it share one class.
        self._class_of: dict[int, str] = {}
        self._root: Any = None
        self._budget = 0

    def parameters(self, schema: Any) -> tuple[list[Field], bool]:
        """The fields of an input schema, and whether it takes others too."""
        self._root, self._budget = schema, MAX_TYPES
        if not isinstance(schema := self._resolve(schema), dict):
            return [], True
        properties, required = self._members(schema)
        others = any(schema.get(key) for key in ("anyOf", "oneOf", "patternProperties"))
        others = others or schema.get("additionalProperties", False) is not False or len(properties) > MAX_FIELDS
        return self._fields(properties, required, 0), others

    def result(self, schema: Any) -> str:
        self._root, self._budget = schema, MAX_TYPES
        return self._annotation(schema, "Result", 0)

    def _annotation(self, schema: Any, hint: str, depth: int) -> str:
        self._budget -= 1
        if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str) and "/" in reference:
            hint = reference.rpartition("/")[2]
        if not isinstance(schema := self._resolve(schema), dict) or depth > MAX_DEPTH or self._budget < 0:
            return "Any"
        choices = [schema["const"]] if "const" in schema else _list(schema.get("enum"))
        if 0 < len(choices) <= MAX_CHOICES and all(isinstance(choice, str | int | None) for choice in choices):
            return _union([f"Literal[{', '.join(map(names.literal, choices))}]"])
        if "properties" not in schema:
            parts = _list(schema.get("allOf"))
            if options := _list(schema.get("anyOf") or schema.get("oneOf")) or (parts if len(parts) == 1 else []):
                return _union([self._annotation(option, hint, depth + 1) for option in options])
        kinds = _list(schema.get("type")) or [schema.get("type")]
        distinct = dict.fromkeys(kind if isinstance(kind, str) else "" for kind in kinds[:8])
        return _union([self._of_kind(kind, schema, hint, depth) for kind in distinct])

    def _of_kind(self, kind: str, schema: dict[str, Any], hint: str, depth: int) -> str:
        if kind == "array":
            items = None if "prefixItems" in schema else schema.get("items")
            return f"list[{self._annotation(items, hint + '_item', depth + 1)}]"
        if kind not in ("object", ""):
            return _SCALARS.get(kind, "Any")
        if id(schema) in self._class_of:
            return self._class_of[id(schema)]
        properties, required = self._members(schema)
        if 0 < len(properties) <= MAX_FIELDS:
            name = names.identifier(
                "".join(word[:1].upper() + word[1:] for word in re.split(r"\W|_", hint)), self._taken
            )
            self._taken.add(name)
            self._class_of[id(schema)] = name
            self._unfinished.add(name)
            self.classes.append(self._typed_dict(name, self._fields(properties, required, depth)))
            self._unfinished.remove(name)
            return name
        values = None if properties else schema.get("additionalProperties")
        return f"dict[str, {self._annotation(values, hint + '_value', depth + 1)}]" if kind else "Any"

    def _fields(self, properties: dict[str, Any], required: set[str], depth: int) -> list[Field]:
        return [
            Field(key, self._annotation(schema, key, depth + 1), key in required, _note(schema) * (self._budget >= 0))
            for key, schema in list(properties.items())[:MAX_FIELDS]
        ]

    def _typed_dict(self, name: str, fields: list[Field]) -> str:
        # In a class, a field would hide a type of the same name.
        types = names.RESERVED.union(*(re.findall(r"\w+", field.annotation) for field in fields))
        as_class = all(names.is_plain(field.key) and field.key not in types for field in fields)
        lines = [f"class {name}(TypedDict):" if as_class else f"{name} = TypedDict({names.literal(name)}, {{"]
        for field in fields:
            annotation = field.annotation
            # A class that holds this one, or this one itself, does not exist yet.
            if self._unfinished.intersection(re.findall(r"\w+", annotation)):
                annotation = names.literal(annotation)
            if not field.required:
                annotation = f"NotRequired[{annotation}]"
            entry = f"{field.key}: {annotation}" if as_class else f"{names.literal(field.key)}: {annotation},"
            lines.append(f"    {entry}{comment(field)}")
        return "\n".join(lines if as_class else [*lines, "})"])

    def _members(self, schema: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
        properties: dict[str, Any] = {}
        required: set[str] = set()
        for part in [*map(self._resolve, _list(schema.get("allOf"))[:MAX_CHOICES]), schema]:
            if isinstance(part, dict):
                properties |= part["properties"] if isinstance(part.get("properties"), dict) else {}
                required.update(key for key in _list(part.get("required")) if isinstance(key, str))
        return properties | dict.fromkeys(sorted(required - properties.keys())), required

    def _resolve(self, schema: Any) -> Any:
        """Follows references within the same schema. Others are never fetched."""
        for _ in range(MAX_DEPTH):
            if not isinstance(schema, dict) or not isinstance(reference := schema.get("$ref"), str):
                return schema
            start, *steps = reference.split("/")
            schema = self._root if start == "#" else None
            for step in steps:
                if isinstance(schema, list):
                    schema = {str(index): item for index, item in enumerate(schema[:MAX_CHOICES])}
                key = unquote(step).replace("~1", "/").replace("~0", "~")
                schema = schema.get(key) if isinstance(schema, dict) else None
        return None


def comment(field: Field) -> str:
    """For the end of the field's line."""
    # These would make the comment an order to a type checker.
    note = re.sub(r"^(type|mypy|pyright):", r"(\1)", field.note)
    return f"  # {note}" if note else ""


def _note(schema: Any) -> str:
    if not isinstance(schema, dict):
        return ""
    facts = [
        f"{key} {json.dumps(schema[key])}" for key in _CONSTRAINTS if isinstance(schema.get(key), str | int | float)
    ]
    description = schema["description"] if isinstance(schema.get("description"), str) else ""
    return names.one_line(f"{description} ({', '.join(facts)})" if facts else description, _MAX_NOTE)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _union(options: list[str]) -> str:
    ordered = sorted(dict.fromkeys(options), key=lambda option: option == "None")
    union = " | ".join(ordered)
    return "Any" if "Any" in ordered or len(ordered) > MAX_CHOICES or len(union) > _MAX_ANNOTATION else union
