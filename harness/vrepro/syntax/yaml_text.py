"""YAML in and out. Reading keeps each value's line and text, and leaves its type to the schema."""

import re
from typing import Any

import yaml

from vrepro.errors import InputError

MAX_VALUES = 50_000
MAX_DEPTH = 30
_NULLS = {"", "~", "null", "Null", "NULL"}
_LAYOUT = re.compile(r"(?m)^[ \xa0-]*+(?:[\w.-]++:[ \xa0]+)?")  # all before a line's value
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Plain(str):
    """An unquoted scalar, as written: YAML would turn `on` into True and `0.30` into 0.3."""

    __slots__ = ()


class Mapping(dict[str, Any]):
    """A mapping that knows where it, and each of its keys, was written."""

    def __init__(self, place: str = "") -> None:
        super().__init__()
        self.place = place
        self.places: dict[str, str] = {}

    def put(self, key: str, value: Any, place: str) -> None:
        self[key] = value
        self.places[key] = place

    def add(self, key: str, value: Any, place: str) -> None:
        if key in self:
            raise InputError(f"{place}: duplicate key '{key}' (first at {self.places[key]}); remove one")
        self.put(key, value, place)


class _Reader:
    """Builds values from parser events, so that depth and size are checked before they cost anything."""

    def __init__(self, text: str, source: str, numbered: bool) -> None:
        self._events = yaml.parse(text, Loader=_Loader)
        self._source = source
        self._numbered = numbered
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._size = 0

    def place(self, mark: Any) -> str:
        return f"{self._source}:{mark.line + 1}" if self._numbered else self._source

    def document(self) -> Any:
        documents: list[Any] = []
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, 0)) is not None:
                if documents:
                    raise InputError(f"{self.place(event.start_mark)}: a second document; keep one to a file")
                documents.append(value)
        return documents[0] if documents else None

    def _value(self, event: Any, depth: int) -> Any:
        place, size_before = self.place(event.start_mark), self._size
        if depth > MAX_DEPTH:
            raise InputError(f"{place}: nested deeper than the limit of {MAX_DEPTH} levels")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise InputError(
                    f"{place}: no anchor is named '{event.anchor}'; quote a value that starts with *"
                )
            value, size = self._anchors[event.anchor]
            self._grow(size, place)
            return value
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise InputError(
                f"{place}: YAML tags such as '{event.tag}' are not supported; write a plain value"
            )
        self._grow(1 + len(getattr(event, "value", "")) // 100, place)
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(place, depth)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, depth + 1))
        elif event.style or event.tag:
            value = event.value
        else:
            value = None if event.value in _NULLS else Plain(event.value)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._size - size_before)
        return value

    def _grow(self, size: int, place: str) -> None:
        self._size += size
        if self._size > MAX_VALUES:
            raise InputError(f"{place}: over the limit of {MAX_VALUES:,} values, with aliases expanded")

    def _mapping(self, place: str, depth: int) -> Mapping:
        mapping = Mapping(place)
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key_place = self.place(event.start_mark)
            key = self._value(event, depth + 1)
            if not isinstance(key, str):
                raise InputError(f"{key_place}: a key must be text")
            mapping.add(str(key), self._value(next(self._events), depth + 1), key_place)
        inherited = mapping.pop("<<", [])
        for base in inherited if isinstance(inherited, list) else [inherited]:
            if not isinstance(base, Mapping):
                raise InputError(f"{mapping.places['<<']}: '<<' takes a mapping, or a list of them")
            for key in base:
                if key not in mapping:
                    mapping.put(key, base[key], base.places[key])
        return mapping


def as_typed(text: str) -> str:
    """Undoes what copying from a web page adds: a Markdown fence, and no-break spaces. No line moves."""
    if fenced := re.fullmatch(r"(?s)(\s*)```\w*[ \t]*(\n.*\n)```", text.rstrip()):
        text = fenced[1] + fenced[2]
    return _LAYOUT.sub(lambda layout: layout[0].replace("\xa0", " "), text)


def parse_yaml(text: str, source: str, *, numbered: bool = True) -> Any:
    """Mappings, lists, `Plain` and quoted strings, and None. `source` starts each error message."""
    reader = _Reader(text, source, numbered)
    try:
        return reader.document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        lines = text.split("\n")
        has_tab = mark is not None and "\t" in "".join(lines[mark.line : mark.line + 1])
        fix = "indent with spaces, not tabs" if has_tab else "check the indentation, quotes and brackets"
        raise InputError(f"{reader.place(mark)}: not valid YAML ({error.problem}); {fix}") from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{source}: not a text file: it holds control characters") from error


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as `1e3`, which YAML 1.1 reads as text but JSON, and so we, as a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    # Only double quotes keep every kind of line break as it is.
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')


_Dumper.add_representer(str, _represent_text)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?[\d.]+[eE][-+]?\d+$"), "-0123456789")
_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"(?i)(true|false|yes|no|on|off)$"), None)


def dump_yaml(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
