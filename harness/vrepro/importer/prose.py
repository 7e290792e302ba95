"""What a report's sentences, lists and tables say: the set-up that fails, those that work, and the model."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby

from vrepro.importer.clauses import Clause, Role
from vrepro.importer.mentions import AITER_SWITCH, SPECULATION, Mentions, Unread
from vrepro.importer.settings import Evidence, Mention, Settings, Source, changed, rivals, spelled
from vrepro.importer.vocabulary import Vocabulary
from vrepro.syntax.flags import PARALLEL_SIZES

TENSOR_PARALLEL = "--tensor-parallel-size"
SIZES = tuple(f"--{name}" for name in PARALLEL_SIZES)

_HUB_NAME = re.compile(
    r"(?:(?<![\w./:@$~-])|(?<=huggingface\.co/))([A-Za-z][\w-]{1,40}/[A-Za-z][\w.-]{1,90}\w)(?![\w/(=-]|[.:]\w)"
)
_CACHED_MODEL = re.compile(r"models--([\w.-]{1,40}?)--([\w.-]{1,90})")
# A model's name has a hyphen and a version or a size. "FP8-weights/BF16-cache" has only types.
_NO_MODEL = re.compile(
    r"(?i)(?:vllm[\w-]*|rocm|tests?|csrc|aiter|docs|gfx\w+|mi\d\w+|[td]p\d*|[fb][pf]\d+|cdna\d|\w{1,2})/.*"
    r"|.*\.(?:py|sh|json|ya?ml|md|txt|cu|cpp|h|so|co|log)|[^/]*/(?:[^-]*|(?:\D|[fb][pf]\d+|int\d)*)"
    r"|[^/]*-[^/]*/\w+-\w+(?<=[a-z]{4})(?<!instruct)(?<!flash)(?<!base)(?<!chat)"
)
_COUNTS = {"one": 1, "single": 1, "two": 2, "four": 4, "eight": 8}
_GPU_COUNT = re.compile(
    rf"(?i)(?<![\w.=-])([1248]|{'|'.join(_COUNTS)}) ?[x×*]? ?(?:AMD )?(?:Instinct )?(?:MI ?\d|GPUs?\b)"
    r"|\bMI\d{3}X? ?[x×*] ?([1248])\b"
)
_LENGTH = r"(\d{1,3}(?:[,_ ]\d{3})+|\d{1,7}(?:\.\d)?)(?: ?([kKM])\b)?"
_PROMPT_LENGTHS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"\b(?:ISL|(?:prompt|input|seq\w*|context)[ _-](?:len\w*|size|tokens)|prompts?|inputs?"
        r"|prefills?|contexts?|sequences?)"
        r"(?:[ :=>≥~(`*]|\b(?:of|is|are|over|above|beyond|past|(?:long|larg|great)er|more|than"
        rf"|exceed\w*|about|around|roughly|at least|under|below|shorter|up to)\b){{1,10}}{_LENGTH}",
        rf"(?<![\w.,]){_LENGTH}\+?[ -]?(?:(?:prompt|input|context)[ -])?"
        r"(?:tokens?|toks?|prompts?|inputs?|ISL)\b",
        r"(?<![\w.,])(\d{1,3}) ?([kKM])\+?[ -](?:long[ -])?(?:context|ctx|prefill|in\b)",
    )
]
_NO_PROMPT = re.compile(
    r"(?i)(?:\b(?:output\w*|generat\w+|decod\w+|OSL|max\w*|cache|batch\w*|chunk\w*|limit|window|block|page)"
    r"\W+(?:(?!prompt|input)\w+\W+){0,3})$"
)
_SHORTEST_PROMPT = 301
_AITER_AT_WORK = re.compile(r"ROCM_?Aiter|rocm_aiter|ROCM_AITER|/aiter/|\[aiter\]|\b[Uu]sing (?i:aiter)")
_RELEASE = re.compile(r"(?i)(?<![\w.])(?<!aiter )(?<!aiter v)v?(0\.[2-9]\d\.\d{1,2})(?![\w+]|\.\w)")
_CHANGED_FROM = re.compile(r" from (\S+(?: \S+)?) to ")
_STARTS_AS_A_SETTING = re.compile(r"(?:export |-e |--env )?[A-Z][A-Z\d_]+[=:]|--?[a-z]|.*\bvllm serve ")
_KEY_AND_VALUE = re.compile(r"[-* `]*([A-Za-z][\w /-]{1,30}?)[ `*]*[:=][ `*]*([\w.+-]{1,20})[`*,]*")
_NO_SETTING = re.compile(
    r"(?i)vllm|model|gpu|rocm|hip|os\b|python|torch|triton|aiter|image|version|commit|hardware|driver|cpu|kernel"
    r"|machine|container|platform|host|node|arch|result|status|outcome|date|note|item|setting|"
    r"variable|flag|config|key|param|name|field|option|component|transformers|device"
)
_MOST_LINES, _LONGEST_LINE = 5000, 2000


@dataclass(frozen=True)
class Workaround:
    """How a set-up that the report says works differs from the one that fails."""

    line: int
    changes: tuple[Mention, ...] = ()
    release: str | None = None


@dataclass
class Prose:
    settings: Settings
    sources: dict[str, Source]
    absent: set[str] = field(default_factory=set)
    """What the set-up that fails is said to be without."""
    workarounds: list[Workaround] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def guess_model(lines: list[str], known: Collection[str]) -> str | None:
    """A report often leaves the organisation out, which `known` gives for its models."""
    text = "\n".join(line[:_LONGEST_LINE] for line in lines[:_MOST_LINES])
    names = Counter("/".join(found) for found in _CACHED_MODEL.findall(text))
    names.update(name for name in _HUB_NAME.findall(text) if name in known or not _NO_MODEL.fullmatch(name))
    if names:
        return names.most_common(1)[0][0]
    words = f" {' '.join(re.findall(r'[a-z0-9]+(?:[.][0-9]+)?', text.lower()))} "

    def fit(model: str) -> tuple[int, int]:
        name = " ".join(re.findall(r"[a-z0-9]+(?:[.][0-9]+)?", model.partition("/")[2].lower()))
        is_telling = re.search(r"\d", name) and len(name) > 4
        if not (is_telling and f" {name} " in words):
            return 0, 0
        count = len(re.findall(rf"(?i)(?<![\w-]){name.replace(' ', '[-_ ]')}(?![.-]?\w)", text))
        return (len(name), count) if count else (0, 0)

    return best if (best := max(known, key=fit, default=None)) and any(fit(best)) else None


def guess_prompt_tokens(clauses: list[Clause]) -> tuple[int, int] | None:
    """The length that the sentences mention, which is often a threshold, and its line."""
    for role in (Role.FAILING, Role.WORKING):
        for clause in (one for one in clauses if one.role is role and not one.is_code):
            for found in (found for pattern in _PROMPT_LENGTHS for found in pattern.finditer(clause.text)):
                scale = {"k": 1 << 10, "m": 1 << 20}.get((found[2] or "").lower(), 1)
                tokens = int(float(re.sub(r"[,_ ]", "", found[1])) * scale)
                if tokens >= _SHORTEST_PROMPT and not _NO_PROMPT.search(clause.text, 0, found.start()):
                    return tokens, clause.line
    return None


def _shows_aiter(lines: list[str]) -> int | None:
    """The line of a log that shows AITER at work. vLLM also lists the backends that it could have chosen."""
    chosen = (line[:_LONGEST_LINE].partition(" out of ")[0] for line in lines[:_MOST_LINES])
    return next((number for number, line in enumerate(chosen, 1) if _AITER_AT_WORK.search(line)), None)


class _Reader:
    def __init__(self, prose: Prose, vocabulary: Vocabulary, *, has_command: bool, overrules: bool) -> None:
        self._prose, self._mentions = prose, Mentions(vocabulary)
        self._has_command, self._overrules = has_command, overrules
        self._unused: dict[str, dict[str, int]] = {}

    def _leave(self, why: str, what: object, line: int) -> None:
        self._unused.setdefault(why, {}).setdefault(str(what)[:80], line)

    def _read(self, clause: Clause, text: str | None = None) -> list[Mention]:
        is_code = clause.is_code and (self._has_command or not _KEY_AND_VALUE.fullmatch(clause.text))
        if is_code and not _STARTS_AS_A_SETTING.match(clause.text):
            return []
        found = self._mentions.read(text or clause.text, is_code=is_code)
        pair = None if found or clause.is_code else _KEY_AND_VALUE.fullmatch(clause.text)
        if pair and not _NO_SETTING.search(pair[1]) and not guess_prompt_tokens([clause]):
            found.append(Unread(clause.text))
        for unread in (one for one in found if isinstance(one, Unread)):
            self._leave("no setting, or no value, that vLLM takes", unread.text, clause.line)
        return [one for one in found if isinstance(one, Mention)]

    def _take(self, mention: Mention, line: int, evidence: Evidence = Evidence.SENTENCE) -> None:
        """The command counts first, and then the first mention."""
        prose, name, value = self._prose, mention.name, mention.value
        held = next((one for one in rivals(name) if one in prose.settings), None)
        if held and self._overrules and prose.sources[held].evidence is Evidence.COMMAND:
            held = None
        if held is None and name not in prose.absent:
            prose.settings = changed(prose.settings, [mention])
            prose.sources[name] = Source(evidence, line)
            prose.absent |= {name} if mention.is_absent else set()
            return
        own = prose.settings.get(name)
        if isinstance(own, dict) and isinstance(value, dict) and not mention.is_absent:
            prose.settings[name] = own = own | {key: value[key] for key in value if key not in own}
            value = own | value
        is_same = (own is None) if mention.is_absent else str(own).lower() == str(value).lower()
        if not (is_same or mention.is_passing or evidence is Evidence.GUESS):
            self._leave("the report also gives another value", mention, line)

    def read(self, clauses: list[Clause]) -> None:
        if self._has_command:  # Then only a block of nothing but settings adds to it.
            mixed = {one.group for one in clauses if one.is_code and not _STARTS_AS_A_SETTING.match(one.text)}
            clauses = [one for one in clauses if not (one.is_code and one.group in mixed)]
        failing = [(one, self._read(one)) for one in clauses if one.role is Role.FAILING]
        ways = self._prose.workarounds
        ways += self._read_workarounds([one for one in clauses if one.role is Role.WORKING])
        # What helps all by itself is no part of the set-up, though a neutral sentence may name it too.
        remedies = [way.changes[0] for way in ways if len(way.changes) == 1 and not way.release]
        for clause, mentions in failing:
            for mention in (one for one in mentions if not one.is_passing):
                if clause.has_verdict or mention not in remedies or mention.name in SIZES:
                    self._take(mention, clause.line)
        for way in ways:
            for mention in way.changes:
                self._infer(mention, way.line)
        for clause, mentions in failing:
            for mention in (one for one in mentions if one.is_passing):
                self._take_passing(mention, clause)
        for clause in (one for one in clauses if one.role is Role.ASIDE):
            for mention in (one for one in self._read(clause) if not one.is_passing):
                if self._prose.settings.get(mention.name) != mention.value:
                    self._leave("only tried, proposed or asked about", mention, clause.line)
        if not self._has_command:
            self._count_gpus(clause for clause, _ in failing)
        speculation = self._prose.settings.get(SPECULATION)
        if (
            speculation == {"method": "mtp"}
            and self._prose.sources[SPECULATION].evidence is not Evidence.COMMAND
        ):
            speculation["num_speculative_tokens"] = 1
        for why, items in self._unused.items():
            listed = "; ".join(f"{what} (line {line})" for what, line in list(items.items())[:12])
            self._prose.notes.append(f"not used, as {why}: {listed}")

    def _take_passing(self, mention: Mention, clause: Clause) -> None:
        """Beside a command, a name counts only in the title."""
        settings = self._prose.settings
        if mention.name in SIZES:
            if not any(name in settings for name in SIZES):
                self._take(mention, clause.line, Evidence.GUESS)
        elif not self._has_command or clause.is_title:
            self._take(mention, clause.line, Evidence.GUESS)

    def _read_workarounds(self, clauses: list[Clause]) -> Iterator[Workaround]:
        for _, grouped in groupby(sorted(clauses, key=lambda one: one.group), key=lambda one: one.group):
            first, *rest = grouped
            if rest or first.is_code:
                ways = [[mention for clause in (first, *rest) for mention in self._read(clause)]]
            else:
                if was := _CHANGED_FROM.search(first.text):
                    for mention in self._read(first, was[1]):
                        self._take(mention, first.line)
                    first = replace(first, text=first.text.replace(was[0], " ", 1))
                ways = [
                    self._read(first, way) for way in re.split(r",? (?:or|and so does|as does) ", first.text)
                ]
            release = None if first.is_code else _RELEASE.search(first.text)
            for way in ways:
                if (changes := tuple(one for one in way if not one.is_passing)) or release:
                    yield Workaround(first.line, changes, release[1] if release else None)

    def _infer(self, mention: Mention, line: int) -> None:
        """What helps to turn off was on."""
        if mention.is_absent and mention.value is not None and not self._has_command:
            self._take(Mention(mention.name, mention.value), line, Evidence.GUESS)
        if mention.name.startswith(AITER_SWITCH) and str(mention.value).lower() in ("0", "false"):
            self._take(Mention(AITER_SWITCH, "1"), line, Evidence.GUESS)

    def _count_gpus(self, clauses: Iterable[Clause]) -> None:
        counts = ((found, one.line) for one in clauses if (found := _GPU_COUNT.search(one.text)))
        if not any(name in self._prose.settings for name in SIZES) and (first := next(counts, None)):
            count = (first[0][1] or first[0][2]).lower()
            self._take(Mention(TENSOR_PARALLEL, str(_COUNTS.get(count, count))), first[1], Evidence.GUESS)


def read_prose(
    clauses: list[Clause], commanded: Prose, vocabulary: Vocabulary, *, has_command: bool, overrules: bool
) -> Prose:
    """Adds to what the command gives. With `overrules` that command is one that works, and the text wins."""
    prose = Prose(dict(commanded.settings), dict(commanded.sources))
    _Reader(prose, vocabulary, has_command=has_command, overrules=overrules).read(clauses)
    if added := [name for name in prose.settings if prose.settings[name] != commanded.settings.get(name)]:
        listed = (
            f"{spelled(name, prose.settings[name])} (line {prose.sources[name].line})" for name in added
        )
        prose.notes.insert(0, f"taken from the text: {'; '.join(listed)}")
    return prose


def add_aiter_from_log(prose: Prose, lines: list[str], clauses: list[Clause]) -> None:
    elsewhere = {one.line for one in clauses if one.role is not Role.FAILING}
    lines = ["" if number in elsewhere else line for number, line in enumerate(lines[:_MOST_LINES], 1)]
    if AITER_SWITCH not in {*prose.settings, *prose.absent} and (line := _shows_aiter(lines)):
        prose.settings[AITER_SWITCH], prose.sources[AITER_SWITCH] = "1", Source(Evidence.GUESS, line)
        prose.notes.append(f"line {line} shows AITER at work, so {AITER_SWITCH}=1 is guessed")
