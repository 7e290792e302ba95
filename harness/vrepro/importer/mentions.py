"""The settings that a clause mentions: as flags and variables, in the build's words, or in everyday ones."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vrepro.errors import InputError
from vrepro.importer.options import SWITCH, read_options
from vrepro.importer.programs import BENCHMARK_OPTIONS
from vrepro.importer.repair import SMART_QUOTES
from vrepro.importer.settings import Mention
from vrepro.importer.vocabulary import NUMBER, Values, Vocabulary, opposites
from vrepro.importer.words import Word
from vrepro.syntax.flags import long_name

AITER_SWITCH = "VLLM_ROCM_USE_AITER"
SPECULATION, BACKEND, EXPERTS = "--speculative-config", "--attention-backend", "--enable-expert-parallel"


@dataclass(frozen=True)
class Unread:
    """Looks like a setting, but gives none."""

    text: str


_Read = Callable[[str, re.Match[str]], Iterator[Mention | Unread]]

_GAP = r"[ `*\"']{0,6}"
_LINK = rf"{_GAP}(?:=|:|\(|(?:is |was |are )?set to\b|(?:is|was|are|of|to|at)\b)?{_GAP}"
_ON, _OFF = "on|enabled?|true|yes|active|1", "off|disabled?|false|no|none|unset|0"
# "On" ends its clause: "AITER on MI300X" does not say that anything was set.
_STATE_AFTER = re.compile(
    rf"(?i){_LINK}(?:turned |switched )?(?:({_ON})|({_OFF}))(?![\w.-]*\w)(?<! on)|{_LINK}(on)\b(?! [\w`])"
)
_FILLER = r"(?: +(?:the|any|an?|of|native|vLLM's))?[ `*\"']*$"
_OFF_BEFORE = re.compile(
    r"(?i)(?:\b(?:without|w/o|no|not using|(?:disabl|remov)(?:e|es|ed|ing)|drop(?:ping|ped)?|unset(?:ting)?"
    rf"|omit(?:ting)?|(?:turn|switch|leav)\w* (?:off|out)|instead of|rather than)|\bnon-){_FILLER}"
)
_NOT_SET = re.compile(
    rf"(?i)(?:\b(?:without|w/o|(?:unset|remov|drop|omit)\w*)|(?:never|not|n't) sets?){_FILLER}"
)
_ON_BEFORE = re.compile(
    rf"(?i)(?:\b(?:with|w/|enabl\w+|us(?:e|es|ing)|(?:turn|switch)\w* on|in|under)|\+){_FILLER}"
)
_VALUE = re.compile(rf"{_LINK}([\w.+-]*\w(?:,\d{{3}})*)", re.IGNORECASE)
_WORD_BEFORE = re.compile(r"([\w.]+)[`*]*[ -]$")

_FOREIGN_SPAN = re.compile(
    r"`(?:docker|podman|pip3?|uv|git|curl|lm.eval|pytest|vllm bench|rocm|\w*Error:)[^`]*`"
)
_NOT_THE_SERVERS = re.compile(
    r"device|ipc|network|rm|privileged|shm-size|group-add|cap-add|max-concurrency|help"
)
_FLAG = re.compile(
    r"""(?<![\w-])(--[a-z][\w-]*|-(?:tp|pp|dp|ep|dcp|cc|sc|ac|O\d)\b)((?:\.[\w-]+)*)
        (?:(?:=|`?:?\ +(?:(?:is\ |set\ )*(?:to|of|at|is|=)\ +)?`?)
           (?:'([^']*)'|"(\{.*\})"|(\{.*\})|"([^"]*)"|(?!-\D)([^\s`,;)\\]+(?:,\d{3})*)))?""",
    re.VERBOSE,
)
_VARIABLE = re.compile(
    r"(?<![\w$./-])(?:VLLM|AITER|HSA|HIP|ROCR|NCCL|RCCL|AMD|AMDGCN|GPU|TORCH|PYTORCH|TRITON|SAFETENSORS|MORI)"
    r"_[A-Z\d_]{1,80}\b"
)
_ASSIGNED = re.compile(r"""=(?:"([^"]*)"|'([^']*)'|([^\s`;)*|]*[^\s`;)*|,.]))""")
_PLACEHOLDER = re.compile(r".*(?:[$<…]|\.\.\.).*|[A-Z]|\w+(?:[/|]\w+)+|\{\w+(?:,\w+)*\}")
_KEYWORD = re.compile(r"(?<![\w.-])[a-z]+(?:_[a-z\d]+)+=[\w.]+")

_SIZES = {"TP": "tensor", "DP": "data", "PP": "pipeline", "DCP": "decode-context", "PCP": "prefill-context"}
_SIZE = re.compile(
    r"(?<![A-Za-z_-])(?:(?P<short>[TD]EP|[TDPE]P|[DP]CP)(?:[ _-]size)?|(?:(?P<ways>\d+)-way )?"
    r"(?P<long>tensor|data|pipeline|expert)[ _-]parallel(?:ism)?(?:[ _-](?:size|degree))?)"
    rf"(?![A-Za-z_])(?:(?:{_LINK}|-)(?P<size>[1-9]\d?)(?![\d.]*\d|[x×B%]))?",
    re.IGNORECASE,
)
_SPECULATION = re.compile(
    r"(?i)(?<![\w/-])(?:MTP|multi.token prediction)(?![a-z_])"
    rf"(?:(?:{_LINK}|-| with | ?\(?[kn] ?= ?)(?P<tokens>[1-9])(?![\w.]*\w))?"
)
_KV_TYPE = r"fp8(?:_\w+)?|bf16|bfloat16|auto"
_KV_CACHE = re.compile(
    rf"(?i)\b(?P<before>{_KV_TYPE})[`*]*[ -]KV(?:[ -]?cache)?\b"
    rf"|\bKV(?:[ _-]?cache)?(?:[ _-](?:d?type|quant\w*|precision))?(?: in)?{_LINK}(?P<after>{_KV_TYPE})\b"
)
_EAGER = re.compile(r"(?i)\b(?:enforce[ _-])?eager(?:[ -]mode)?\b")
_GRAPHS = re.compile(r"(?i)\b(?:CUDA|HIP)[ -]?graphs?\b")
# AITER's name with a version is a package, and with a part's name is that part's switch.
_AITER = re.compile(r"(?i)(?<![\w/-])AITER(?![\w/.#]*\w)(?![ `*:=|]*(?:version|commit|v?\d+\.|[\da-f]{7}))")
_PART = re.compile(r"['’]?s? (\w+(?: attention)?)")
_ATTENTION = re.compile(rf"(?i:\b(?:attention|attn)[ _-]backend){_LINK}([A-Z]+(?:_[A-Z\d]+)+)\b")
_CHOICE = re.compile(r"\b[A-Za-z][A-Za-z\d]*_\w+|\bPIECEWISE\b")
_CHOSEN_BY_VLLM = re.compile(r"(?i)\b(?:picks?|picked|select\w+|chooses|chose|falls? back|by default)\b")
# These are read even where no build is at hand.
_EVERYDAY = {
    **dict.fromkeys(("enable-prefix-caching", "enable-chunked-prefill", "async-scheduling"), Values(True)),
    **dict.fromkeys(("block-size", "max-model-len", "max-num-seqs"), Values(is_number=True)),
    **dict.fromkeys(("max-num-batched-tokens", "gpu-memory-utilization"), Values(is_number=True)),
}
_SYNONYMS = {"max model length": "max model len", "prefix cache": "prefix caching", "APC": "prefix caching"}


def _state(text: str, start: int, end: int) -> bool | None:
    """Whether the words around a switch's name say on or off."""
    if after := _STATE_AFTER.match(text, end):
        return not after[2]
    before = text[max(0, start - 40) : start]
    return False if _OFF_BEFORE.search(before) else True if _ON_BEFORE.search(before) else None


def _spaced(name: str) -> str:
    return re.sub(r"[_ -]", " ", name.lower())


def _nested(path: tuple[str, ...], value: Any) -> Mention:
    if path[1:] and isinstance(value, str) and value.isdecimal():
        value = int(value)
    for key in reversed(path[1:]):
        value = {key: value}
    if value is False:
        return Mention(f"--no-{path[0]}", True)
    return Mention(f"--{path[0]}", value)


class Mentions:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    @cached_property
    def _names(self) -> dict[str, tuple[tuple[str, ...], Values]]:
        """Each flag, and each key of a flag's JSON, by its name with spaces."""

        def within(path: tuple[str, ...], values: Values) -> Iterator[tuple[tuple[str, ...], Values]]:
            for key, inner in values.keys.items():
                yield from within((*path, key), inner) if inner.keys else [((*path, key), inner)]

        flags = _EVERYDAY | self._vocabulary.flags
        keys = [one for name, values in flags.items() for one in within((name,), values)]
        names = {_spaced(path[-1]): (path, values) for path, values in reversed(keys) if "_" in path[-1]}
        names |= {_spaced(name): ((name,), values) for name, values in flags.items() if not values.keys}
        switches = {name.removeprefix("enable "): one for name, one in names.items() if one[1].is_switch}
        names = switches | names
        names |= {_spaced(word): names[name] for word, name in _SYNONYMS.items()}
        return {name: one for name, one in names.items() if one[1] != Values()}

    @cached_property
    def _any_name(self) -> re.Pattern[str]:
        names = (
            re.escape(name).replace("\\ ", "[ _-]") for name in sorted(self._names, key=len, reverse=True)
        )
        return re.compile(rf"(?i)(?<![\w./-])(?:{'|'.join(names)})(?![\w-])")

    @cached_property
    def _telling_choices(self) -> dict[str, tuple[str, ...]]:
        """Choices such as ROCM_AITER_FA or FULL_DECODE_ONLY, which say by themselves what they are for."""
        paths = [("attention-backend",), ("kv-cache-dtype",), ("compilation-config", "cudagraph_mode")]
        return {
            choice: path
            for path, values in self._names.values()
            if path in paths
            for choice in values.choices
            if "_" in choice or choice == "PIECEWISE"
        }

    def read(self, text: str, *, is_code: bool = False) -> list[Mention | Unread]:
        """Each reader hides what it has read from those after it."""
        text, found = _FOREIGN_SPAN.sub(" ", text.translate(SMART_QUOTES)), []
        readers: list[tuple[re.Pattern[str], _Read]] = [(_FLAG, self._flag), (_VARIABLE, self._variable)]
        if not is_code:
            readers += [(_SIZE, self._size), (_SPECULATION, self._speculation), (_KV_CACHE, self._kv_cache)]
            readers += [(_EAGER, self._eager), (self._any_name, self._by_name), (_ATTENTION, self._attention)]
            readers += [(_CHOICE, self._choice)]
            readers += [(_GRAPHS, self._graphs), (_AITER, self._aiter)]
            readers += [(_KEYWORD, lambda _, keyword: iter([Unread(keyword[0])]))]
        for pattern, reader in readers:
            hidden = list(text)
            for match in pattern.finditer(text):
                if mentions := list(reader(text, match)):
                    found += mentions
                    is_switch = pattern is _FLAG and getattr(mentions[0], "value", True) is True
                    end = match.end(2) if is_switch else match.end()  # The next word is no switch's value.
                    end += len(assigned[0]) if (assigned := _ASSIGNED.match(text, end)) else 0
                    hidden[match.start() : end] = "§" * (end - match.start())
            text = "".join(hidden)
        return found

    def _flag(self, text: str, found: re.Match[str]) -> Iterator[Mention | Unread]:
        name = "optimization-level" if found[1][:2] == "-O" else long_name(found[1])
        values = self._vocabulary.flag(self._vocabulary.whole_name(name))
        is_foreign = BENCHMARK_OPTIONS.fullmatch(name) or _NOT_THE_SERVERS.fullmatch(name)
        if values is None and (self._vocabulary.flags or is_foreign):
            yield Unread(found[1])
            return
        is_quoted, value = found[7] is None, next((one for one in found.groups()[2:] if one is not None), "")
        value = value if is_quoted else re.sub(r"(?<=\d),(?=\d{3})", "", value).rstrip(".:!?*")
        is_switch = found[1][:2] == "-O" or (values.is_switch if values else bool(SWITCH.fullmatch(name)))
        is_absent = _state(text, found.start(), found.end(2) if is_switch else len(text)) is False
        if is_switch and not found[2]:
            arguments = [found[1]]
            if is_absent and not _OFF_BEFORE.search(text[: found.start()]):  # It is said to be off.
                yield Mention(f"--{opposites(name)[0]}", True)
                return
        elif self._is_value(value, values, found):
            arguments = [found[1] + found[2], value]
        else:
            yield Mention(f"--{name}", None, is_absent=True) if is_absent else Unread(found[0].strip("`."))
            return
        try:
            options = read_options(list(map(Word, arguments)))
        except InputError:
            yield Unread(found[0])
            return
        yield from (Mention(f"--{flag}", value, is_absent) for flag, value in options.flags.items())
        yield from map(Unread, options.placeholders)

    @staticmethod
    def _is_value(value: str, values: Values | None, found: re.Match[str]) -> bool:
        """Outside a code span, the word after a flag may only be the sentence going on."""
        if value.startswith("{") and ":" in value:
            return True
        if not value or (
            _PLACEHOLDER.fullmatch(value) and ((values and values.is_number) or "/" not in value)
        ):
            return False
        if values and not values.keys and values != Values():
            return values.takes(value) or (value == "auto" and values.is_number)
        is_in_span = found.string.count("`", 0, found.start()) % 2 and "`" not in found[0]
        return bool(is_in_span or "=" in found[0] or not value.isalpha() or found.start() == 0)

    def _variable(self, text: str, found: re.Match[str]) -> Iterator[Mention | Unread]:
        name, values = found[0], self._vocabulary.variables.get(found[0], Values())
        is_absent = bool(_OFF_BEFORE.search(text[: found.start()]))
        if name.startswith(f"{AITER_SWITCH}_"):  # Such a switch means nothing unless AITER is on.
            yield Mention(AITER_SWITCH, "1", is_passing=True)
        if assigned := _ASSIGNED.match(text, found.end()):
            value = assigned[1] or assigned[2] or assigned[3] or ""
            is_open = not value or _PLACEHOLDER.fullmatch(value)
            yield Unread(name + assigned[0]) if is_open else Mention(name, value, is_absent)
        elif not name.startswith(("VLLM_", "AITER_")) and not text.startswith(":", found.end()):
            return  # TRITON_ATTN is a backend, and HSA_STATUS_ERROR an error.
        elif (said := _VALUE.match(text, found.end())) and (
            said[1].isdecimal() or values.choice(said[1]) or said[1].lower() in ("true", "false")
        ):
            yield Mention(name, said[1])
        elif _NOT_SET.search(text[: found.start()]):
            yield Mention(name, "1" if values.is_switch or "_USE_" in name else None, is_absent=True)
        elif (state := _state(text, *found.span())) is not None and (values.is_switch or "_USE_" in name):
            yield Mention(name, str(int(state)))
        elif name.startswith(("VLLM_", "AITER_")):
            yield Unread(name)

    def _size(self, text: str, found: re.Match[str]) -> Iterator[Mention]:
        kind = (found["short"] or f"{found['long'][0]}P").upper()
        size, state = found["size"] or found["ways"], _state(text, *found.span())
        if found["short"] and not (size or found["short"].isupper()):
            return
        if kind.endswith("EP"):
            is_off = state is False if not size else size == "1"
            yield Mention(EXPERTS, True, is_off, is_passing=state is None and not size)
            if size and not is_off:
                # Experts are spread over the ranks that there are, so this counts only if nothing else does.
                flag = "--data-parallel-size" if kind == "DEP" else "--tensor-parallel-size"
                yield Mention(flag, size, is_passing=kind == "EP")
        elif size or state is False:
            yield Mention(f"--{_SIZES[kind]}-parallel-size", size, is_absent=not size)

    def _speculation(self, text: str, found: re.Match[str]) -> Iterator[Mention]:
        tokens, state = found["tokens"], _state(text, *found.span())
        if count := re.search(r"(?i)(?<![\d,.])([1-9]) (?:(?:speculative|draft|spec|MTP) )?tokens?", text):
            tokens = tokens or count[1]
        value = {"method": "mtp"} | ({"num_speculative_tokens": int(tokens)} if tokens else {})
        yield Mention(SPECULATION, value, state is False, is_passing=state is None and not tokens)

    def _kv_cache(self, text: str, found: re.Match[str]) -> Iterator[Mention]:
        kind = (found["before"] or found["after"]).lower()
        is_off = bool(found["before"]) and _state(text, *found.span()) is False
        yield Mention("--kv-cache-dtype", kind if kind.startswith("fp8") else "auto", is_off)

    def _eager(self, text: str, found: re.Match[str]) -> Iterator[Mention]:
        state = _state(text, *found.span())
        yield Mention(
            "--enforce-eager", True, state is False, is_passing=state is None and found[0].isalpha()
        )

    def _graphs(self, text: str, found: re.Match[str]) -> Iterator[Mention]:
        if _state(text, *found.span()) is False:
            yield Mention("--enforce-eager", True)
        elif (mode := self._names.get("cudagraph mode")) and (said := _VALUE.match(text, found.end())):
            yield from [_nested(mode[0], said[1])] if said[1] in mode[1].choices else []

    def _aiter(self, text: str, found: re.Match[str]) -> Iterator[Mention]:
        part = _PART.match(text, found.end())
        switch = f"{AITER_SWITCH}_{part[1].upper().replace(' ', '_')}" if part else ""
        state = _state(text, found.start(), part.end()) if part else None
        if state is not None and switch in self._vocabulary.variables:
            yield Mention(switch, str(int(state)))
            yield Mention(AITER_SWITCH, "1")
            return
        state = _state(text, *found.span())
        yield Mention(AITER_SWITCH, str(int(state is not False)), is_passing=state is None)

    def _by_name(self, text: str, found: re.Match[str]) -> Iterator[Mention]:
        path, values = self._names[_spaced(found[0])]
        is_one_word = found[0].isalpha() and not path[0].startswith("enable-")
        is_a_key = found.start() == 0 and text.startswith(":", found.end()) and path != ("quantization",)
        if is_one_word and not is_a_key and not text.startswith("=", found.end()):
            return  # "Quantization: fp8" describes the checkpoint.
        after, before = _VALUE.match(text, found.end()), _WORD_BEFORE.search(text[: found.start()])
        said = after[1].replace(",", "") if after else ""
        if values.is_number and NUMBER.fullmatch(said):
            yield _nested(path, said)
        elif choice := values.choice(said) or (before and values.choice(before[1])):
            yield from self._backend(choice, text) if path == (BACKEND[2:],) else [_nested(path, choice)]
        elif values.is_switch and (state := _state(text, *found.span())) is not None:
            yield _nested(path, state)

    def _attention(self, text: str, found: re.Match[str]) -> Iterator[Mention | Unread]:
        yield from [Unread(found[0])] if self._vocabulary.flags else self._backend(found[1], text)

    def _choice(self, text: str, found: re.Match[str]) -> Iterator[Mention]:
        if _OFF_BEFORE.search(text[: found.start()]):
            return
        if (path := self._telling_choices.get(found[0])) == (BACKEND[2:],):
            yield from self._backend(found[0], text)
        elif path:
            yield _nested(path, found[0])

    @staticmethod
    def _backend(name: str, text: str) -> Iterator[Mention]:
        if not _CHOSEN_BY_VLLM.search(text):
            yield Mention(BACKEND, name)
        if "AITER" in name:
            yield Mention(AITER_SWITCH, "1", is_passing=True)
