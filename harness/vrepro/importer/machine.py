"""What a page says about the reporter's machine: the version of vLLM, the GPU and the variables."""

import re
from collections import Counter
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from vrepro.builds.spec import UPSTREAM
from vrepro.gpus import ACCELERATORS
from vrepro.importer.clauses import Clause, Role
from vrepro_backends.gpus import DEFAULT_GPU, GPUS

_VERSION = r"v?(\d{1,2}\.\d{1,3}\.(?:\d{1,3}|(?=dev))[\w.+]{0,80})"
_IN_A_TAG = re.compile(
    r"vllm[\w./-]{0,60}:(?:[\w.-]{0,80}?vllm[_-]?)?v?(0\.\d{1,3}\.\d{1,3}(?:rc\d+)?)", re.I
)
# The surest source comes first.
_STATED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"vLLM (?:API )?server version {_VERSION}|LLM engine \({_VERSION}\)|█ +version {_VERSION}",
        rf"\bvLLM Version[ *]{{0,40}}[:=|][ *`]{{0,40}}{_VERSION}",
    )
]
_MENTIONED = re.compile(
    rf"(?<![\w-])vllm(?:\[\w+\])?(?:[ *`:=|(@-]{{1,40}}(?:version|release)?[ *`:=]{{0,4}}){_VERSION}",
    re.IGNORECASE,
)
_BARE = re.compile(
    r"(?:\b(?:in|on|with|since|to|version) `?v|\(v|^\W*(?:version|release|build|nightly)\W{1,6}v?"
    r"|(?<![\w.])v?(?=0\.[2-9]\d\.))(0\.\d{1,3}\.\d{1,3}(?:rc\d+)?)\b",
    re.IGNORECASE,
)
_OF_A_NIGHTLY = re.compile(r"(?<![\w.])v?(0\.[1-9]\d\.\d{1,2}(?:rc\d{1,2})?\.dev\d{1,5}(?:\+[\w.]{1,60})?)")
_OTHER_PACKAGE = re.compile(r"(?i)(?:aiter|torch\w*|triton|mori|flash\w*|quark|transformers)\W{1,20}v?0\.")
_LABELLED_COMMIT = re.compile(
    r"(?i)\W*(?:git |vllm )?(?:commit|sha|revision)(?: hash| id)?\W{1,6}([0-9a-f]{7,40})\b"
)
_TELLS = re.compile(r"(?i)llm|mi[ -]?\d|gfx|radeon|strix")
_COMMIT = re.compile(
    r"(?:\+g|\.g|git sha: |vllm[\w./-]{0,60}:(?:nightly|ci_base)[-_]"
    r"|\bvllm\b[^\n]{0,40}?(?:commit|main|sha)[ :@`*(]{1,6})([0-9a-f]{7,40})\b",
    re.IGNORECASE,
)
_GPU_NAME = re.compile(
    r"(?:(?<![a-z0-9])|(?<=\dx))MI[ -]?([1-4]\d[058]|[56]0)([XA]?)(?![a-z0-9])", re.IGNORECASE
)
_RADEON = re.compile(r"Radeon[ (A-Za-z)]{1,20}\d{4}\w{0,3}|Strix Halo")
_GFX = re.compile(r"(?<![a-z0-9])gfx[0-9]{2,3}[0-9a-f](?![a-z0-9])")
_ARCHITECTURES = {"gfx90a": ["MI250X", "MI250", "MI210"]} | {
    architecture: sorted(
        (gpu.name for gpu in GPUS.values() if gpu.architecture == architecture),
        key=lambda name: name != DEFAULT_GPU,
    )
    for architecture in {gpu.architecture for gpu in GPUS.values()}
}
_VARIABLES_SECTION = re.compile(r"^ *Environment Variables *\n *=+ *\n((?:.*=.*\n?){1,300})", re.MULTILINE)
_VARIABLE = re.compile(r"^ *((?:VLLM|AITER|HSA)_(?!WORKER_MULTIPROC)\w+)=(\S+) *$", re.MULTILINE)
_LONGEST_LINE = 2000


@dataclass(frozen=True)
class Machine:
    versions: tuple[Version, ...] = ()
    """The likeliest first."""
    commit: str | None = None
    gpu: str | None = None
    """In the page's words."""
    accelerators: tuple[str, ...] = ()
    """The models that `gpu` may be; empty if vrepro knows none."""

    @property
    def version(self) -> Version | None:
        return self.versions[0] if self.versions else None

    @property
    def release(self) -> str | None:
        """The version, if it is that of a release and of no build between two."""
        version = self.version
        return version.public if version and not version.is_prerelease else None

    @property
    def described(self) -> str:
        return next((name for name in self.accelerators if name in GPUS), DEFAULT_GPU)

    @property
    def build(self) -> str | None:
        return self.release or (f"{UPSTREAM}@{self.commit}" if self.commit else None)


def read_machine(lines: list[str], clauses: list[Clause], image: str = "", hints: str = "") -> Machine:
    """`image` is the one that the server runs in. `hints`, such as the file's name, may name the GPU."""
    lines = [line[:_LONGEST_LINE] for line in lines]
    about_vllm = [image, *(line for line in lines if "llm" in line.lower() or "█" in line)][:5000]
    # Where a version works is not where to look for the failure. A pip line or a log's is in no clause.
    in_clauses = {clause.line for clause in clauses}
    said = [one.text for role in (Role.FAILING, Role.ASIDE) for one in clauses if one.role is role]
    said += [line for number, line in enumerate(lines, 1) if number not in in_clauses and _TELLS.search(line)]
    failing = [image, *(text for text in said if "llm" in text.lower())][:5000]
    others = [text for text in said if "0." in text and not _OTHER_PACKAGE.search(text)][:5000]
    sources = [*((pattern, about_vllm) for pattern in _STATED), (_IN_A_TAG, [image])]
    sources += [(_MENTIONED, failing), (_IN_A_TAG, failing), (_OF_A_NIGHTLY, others)]
    texts = [
        next(filter(None, one.groups()))
        for pattern, where in sources
        for line in where
        for one in pattern.finditer(line)
    ]
    if not texts:  # In a report on vLLM, "crashes in v0.27.1" speaks of vLLM.
        texts = [found for text in others for found in _BARE.findall(text)]
    versions = tuple(dict.fromkeys(filter(None, map(_version, texts))))[:5]
    commits = [
        found[1]
        for text in [*texts[:1], *failing]
        if "torch" not in text.lower() and (found := _COMMIT.search(text))
    ]
    commits += [found[1] for text in said[:5000] if (found := _LABELLED_COMMIT.match(text))]
    return Machine(versions, next(iter(commits), None), *_gpu([hints, *lines], [hints, *said]))


def _version(text: str) -> Version | None:
    try:
        version = Version(text.partition("+")[0].rstrip("."))
    except InvalidVersion:
        return None
    return (
        version if version >= Version("0.2") and version.major < 2 else None
    )  # a clone with no tags says 0.1.dev


def _gpu(lines: list[str], failing: list[str]) -> tuple[str | None, tuple[str, ...]]:
    lines = [line for line in lines if re.search(r"(?i)mi[ -]?\d|gfx|radeon|strix", line)][:5000]
    # collect_env says what is there; other lines may list what a build supports, or where it works.
    stated = [line for line in lines if "GPU models and configuration" in line]
    for candidates in (stated, failing[:5000], lines):
        names = Counter(
            f"MI{found[1]}{found[2].upper()}" for line in candidates for found in _GPU_NAME.finditer(line)
        )
        ids = Counter(found[0] for line in candidates if len(set(found := _GFX.findall(line))) == 1)
        radeons = Counter(found for line in candidates for found in _RADEON.findall(line))
        if counts := names or ids or radeons:
            name = counts.most_common(1)[0][0]
            known = [one for one in (name, f"{name}X") if one in ACCELERATORS][:1]
            return name, tuple(known or _ARCHITECTURES.get(name, []))
    return None, ()


def collected_variables(text: str) -> dict[str, str]:
    """Those of vLLM and ROCm that the output of collect_env lists."""
    section = _VARIABLES_SECTION.search(text)
    return dict(_VARIABLE.findall(section[1])) if section else {}
