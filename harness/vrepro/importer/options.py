"""A command's arguments become flags by long name, read the way vLLM's own parser reads them."""

import ast
import json
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

from vrepro.errors import InputError
from vrepro.importer.repair import SMART_QUOTES
from vrepro.importer.words import Word
from vrepro.syntax.flags import long_name, whole_number

_FLAG = re.compile(r"(--?)([A-Za-z][\w-]*)((?:\.[\w-]+)*)(\+?)(?:=(.*))?", re.DOTALL | re.ASCII)
SWITCH = re.compile(
    r"(?:no|enable|disable|enforce|trust|skip)-.*|async-scheduling|headless|language-model-only"
)
_LIST = re.compile(r"(?!max-|num-).*s|served-model-name|api-key|middleware|.*-plugin")
_OPEN_PAIR = re.compile(
    r"""(?:"(\w+)"\s*:\s*(?:(?!(?i:true|false|null|none)\b)(?:[A-Z]|[A-Z][A-Z_]+|[a-z])\b|"?<[^<>]{1,80}>"?
          |"?\$\{?\w+\}?"?|\[[^\[\]]{0,200}(?:\.\.\.|…)[^\[\]]{0,200}\]|"?(?:\.\.\.|…)"?)
       |(?<=[,{])\s*(?:\.\.\.|…))\s*(?:,|(?=\}))""",
    re.VERBOSE,
)
_HOLDS_JSON = re.compile(r".*-(?:config|kwargs|overrides)|rope-scaling")


@dataclass
class Options:
    flags: dict[str, Any] = field(default_factory=dict)
    positional: list[Word] = field(default_factory=list)
    unknown: dict[str, list[str]] = field(default_factory=dict)  # by flag, why its value cannot be told
    notes: list[str] = field(default_factory=list)
    placeholders: list[str] = field(default_factory=list)  # the keys of JSON that were left out for one


def read_options(words: list[Word], aliases: dict[str, str] | None = None, strict: bool = True) -> Options:
    """`aliases` are those of another program than vLLM. With `strict`, broken JSON is refused."""
    options, index = Options(), 0
    while index < len(words):
        word = words[index]
        index += 1
        flag = _FLAG.fullmatch(re.sub(r"^-O(?=\d)", "-O=", word.text))
        if not flag:
            options.positional.append(word)
            continue
        values = [] if flag[5] is None else [word._replace(text=flag[5])]
        name = flag[2].replace("_", "-")
        if flag[1] + name != "--n":  # a benchmark's own flag, where `-n` is the server's
            name = long_name(name) if aliases is None else aliases.get(name, name)
        while (
            flag[5] is None
            and index < len(words)
            and _takes(name, values, words[index], bool(options.positional))
        ):
            values.append(words[index])
            index += 1
        if name == "optimization-level" and (flag[3] or (values and values[0].text.startswith("{"))):
            name = "compilation-config"  # what -O meant in older releases
        if unknown := [reason for value in values for reason in value.unknown]:
            options.unknown.setdefault(name, []).extend(unknown)
        texts = [value.text for value in values]
        if flag[3] and not texts:
            raise InputError(f"{word.text[:80]} has no value; give it one")
        if not flag[3] and len(texts) == 1 and (rest := _without_placeholders(texts[0], bool(unknown))):
            options.placeholders += [f"--{name}.{key}" for key in rest[1]]
            if rest[0]:
                set_flag(options, name, rest[0])
            continue
        if flag[3]:
            value: Any = texts[0].split(",") if flag[4] else _dotted_value(texts[0])
            for key in reversed(flag[3].split(".")[1:20]):
                value = {key: value}
        else:
            value = _value(name, texts, strict and not unknown)
        set_flag(options, name, value, merge=bool(flag[3]))
    return options


def as_arguments(settings: dict[str, Any]) -> list[Word]:
    """Keywords or a config file's keys, as a command line. A `Word` among the values may be unknown."""
    words = []
    for key, value in settings.items():
        name = str(key).lstrip("-").replace("_", "-")
        if isinstance(value, bool):
            words.append(Word(f"--{name}" if value else f"--no-{name}"))
        elif isinstance(value, Word):
            words.append(value._replace(text=f"--{name}={value.text}"))
        elif isinstance(value, list | tuple) and len(value) > 1:
            words += [Word(f"--{name}"), *(Word(_spelled(item)) for item in value)]
        elif value not in (None, [], ()):
            words.append(Word(f"--{name}={_spelled(value[0] if isinstance(value, list | tuple) else value)}"))
    return words


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def set_flag(options: Options, name: str, value: Any, merge: bool = False) -> None:
    opposite = name.removeprefix("no-") if name.startswith("no-") else f"no-{name}"
    if value is False:
        name, opposite, value = opposite, name, True
    before = options.flags.get(name)
    if merge and isinstance(before, dict):
        value = merged(before, value)
    elif options.flags.pop(opposite, None) is not None or before not in (None, value):
        options.notes.append(f"--{name} is given more than once; the last counts, as in vLLM")
    options.flags[name] = value


def parse_mapping(text: str) -> dict[str, Any] | None:
    """A JSON object, also with typographic quotes or written as a Python dict."""
    if not text.lstrip().startswith("{") or text.count("{") + text.count("[") > 2000:
        return None
    for spelling in (text.strip(), text.strip().translate(SMART_QUOTES)):
        for parse in (json.loads, ast.literal_eval):
            try:
                with warnings.catch_warnings(action="ignore"):
                    value = json.loads(json.dumps(parse(spelling), allow_nan=False))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(value, dict):
                return value
    return None


def _without_placeholders(text: str, has_gaps: bool) -> tuple[dict[str, Any], list[str]] | None:
    """A JSON object less its keys whose value is one such as N or <size>, and those keys.

    With `has_gaps`, a value that holds a variable of the shell's is one too.
    """
    text = text.translate(SMART_QUOTES)
    pairs = [
        found
        for found in _OPEN_PAIR.finditer(text[:8000] if text.startswith("{") else "")
        if has_gaps or "$" not in found[0]
    ]
    for found in reversed(pairs):
        text = text[: found.start()] + text[found.end() :]
    rest = parse_mapping(re.sub(r",\s*(?=})", "", text)) if pairs else None
    return None if rest is None else (rest, [found[1] or "…" for found in pairs])


def _takes(name: str, values: list[Word], word: Word, has_model: bool) -> bool:
    if _FLAG.fullmatch(word.text):
        return False
    if values:
        return bool(_LIST.fullmatch(name)) and not word.unknown
    # A name that reads like a switch may still take a value, unless that could be the model.
    return has_model or not SWITCH.fullmatch(name) or word.text.lower() in ("true", "false")


def _value(name: str, texts: list[str], strict: bool) -> Any:
    if len(texts) != 1:
        return texts or True
    text = texts[0]
    if SWITCH.fullmatch(name) and text.lower() in ("true", "false"):
        return text.lower() == "true"
    mapping = parse_mapping(text)
    if mapping is None and strict and text.startswith("{") and _HOLDS_JSON.fullmatch(name):
        raise InputError(f"the value of --{name} is not valid JSON; check its quotes, commas and braces")
    return text if mapping is None else mapping


def _dotted_value(text: str) -> Any:
    if text[-1:].isalpha() and (size := whole_number(text)) is not None:
        return size
    wrapped = parse_mapping(f'{{"value": {text}}}')
    return wrapped["value"] if wrapped and list(wrapped) == ["value"] and text != "None" else text


def merged(base: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in more.items():
        before = result.get(key)
        if isinstance(before, dict) and isinstance(value, dict):
            value = merged(before, value)
        elif isinstance(before, list) and isinstance(value, list):
            value = before + value
        result[key] = value
    return result
