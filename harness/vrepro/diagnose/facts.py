"""What a server says about itself: its cache, graphs, backends and versions."""

import re
from functools import lru_cache

from vrepro.diagnose.model import Facts
from vrepro.redaction import redact

_GIB = r"(-?\d{1,9}(?:\.\d{1,9})?) ?GiB"
_VERSION = r"v?(\d[\w.+-]{0,80})"
_BACKEND = r"(?:AttentionBackendEnum\.|_Backend\.)?([\w ]{1,40}?)"

# Matched at the start of the text, so that a prompt which quotes one of them is no fact.
_STATEMENTS = [
    (name, re.compile(pattern))
    for name, pattern in (
        ("gib", rf"Available KV cache memory: {_GIB}"),
        ("gib", rf"model weights take .{{0,200}} reserved for KV Cache is {_GIB}"),
        ("final_gib", rf"Extended KV cache to [\d,]+ blocks \({_GIB}"),
        ("tokens", r"[\w+ ]{1,24} KV cache size: (\d[\d,]{0,20}) tokens"),
        ("chunk", r"Chunked prefill is enabled with max_num_batched_tokens=(\d{1,9})"),
        ("jit_watched", r"(Kernel JIT monitor activated)"),
        ("jit_late", r"\w{1,20} (?:kernel )?JIT compilation during inference: (\S{1,200}?)\.?(?: |$)"),
        ("vllm", rf"vLLM (?:API )?server version {_VERSION}"),
        ("vllm", rf"Initializing an? (?:V\d )?LLM engine \({_VERSION}\)"),
        ("vllm", rf"[▄█▀ ]{{8,60}}version {_VERSION}"),
        ("nccl", rf"vLLM is using nccl=={_VERSION}"),
        ("rccl", rf"RCCL version ?:? {_VERSION}"),
        ("hip", rf"HIP (?:runtime )?version +: {_VERSION}"),
        ("rocm", rf"ROC[mM] [vV]ersion +: {_VERSION}"),
        ("torch", rf"PyTorch version *: {_VERSION}"),
        ("mla_prefill", rf"Using {_BACKEND} MLA prefill backend"),
        ("moe", rf"Using '?{_BACKEND}'? (?:\w+ MoE backend|backend for \w+ MoE)"),
        ("moe", rf"Using {_BACKEND} MoE backend"),
        ("attention", rf"Using {_BACKEND} (?:attention )?backend(?: out of| on V1| \(selected|\.?$)"),
        ("attention", rf".{{0,200}}Overriding with {_BACKEND} out of potential backends"),
    )
]
_BACKEND_NAMES = {"mla_prefill", "moe", "attention"}
_TABLE_ROW = re.compile(r" *(\w{1,40}) +\| +\d+ \| ([^|]{1,120}?) *\|")
_GRAPHS = re.compile(r"Capturing (?:CUDA|HIP) graphs? ?(\([^)]{0,80}\)|shapes)?: +\d+%\|[^|]*\| *(\d{1,6})/")
_MOST_ENTRIES = 32
_MOST_KERNELS = 256


@lru_cache(maxsize=1024)
def _statement(text: str) -> tuple[str, str] | None:
    return next(((name, found[1]) for name, pattern in _STATEMENTS if (found := pattern.match(text))), None)


class FactSheet:
    def __init__(self) -> None:
        self._sizes: dict[str, float] = {}
        self._versions: dict[str, str] = {}
        self._announced: dict[str, str] = {}
        self._table: dict[str, list[str]] = {}
        self._bars: dict[str, int] = {}
        self._late: set[str] | None = None

    def read(self, level: str, text: str) -> bool:
        """Returns whether the text stated a fact."""
        if stated := _statement(text[:400]):
            self._note(*stated)
        elif not level and "graph" in text and (bar := _GRAPHS.search(text)):
            label = bar[1] or ""
            if label in self._bars or len(self._bars) < _MOST_ENTRIES:
                self._bars[label] = max(self._bars.get(label, 0), int(bar[2]))  # every rank draws the same
        elif level and (row := _TABLE_ROW.match(text)):
            if row[1] in self._table or len(self._table) < _MOST_ENTRIES:
                chosen = self._table.setdefault(row[1], [])
                if row[2] not in chosen and len(chosen) < _MOST_ENTRIES:
                    chosen.append(row[2])
        else:
            return False
        return True

    def _note(self, name: str, value: str) -> None:
        if name in ("gib", "final_gib", "tokens", "chunk"):
            size = float(value.replace(",", ""))
            self._sizes[name] = min(size, self._sizes.get(name, size))
        elif name in ("jit_watched", "jit_late"):
            self._late = self._late or set()
            if name == "jit_late" and len(self._late) < _MOST_KERNELS:
                self._late.add(redact(value))
        elif name in _BACKEND_NAMES:
            self._announced.setdefault(name, value)
        else:
            self._versions.setdefault(name, value)

    def facts(self) -> Facts:
        graphs: dict[str, int] = {}
        for label, count in self._bars.items():
            mode = "piecewise" if "PIECEWISE" in label else "full" if "FULL" in label else "unspecified"
            graphs[mode] = graphs.get(mode, 0) + count
        backends = self._announced | {layer: ", ".join(chosen) for layer, chosen in self._table.items()}
        return Facts(
            kv_cache_gib=self._sizes.get("final_gib", self._sizes.get("gib")),
            kv_cache_tokens=int(self._sizes["tokens"]) if "tokens" in self._sizes else None,
            chunk_tokens=int(self._sizes["chunk"]) if "chunk" in self._sizes else None,
            graphs=graphs,
            late_kernels=None if self._late is None else sorted(self._late),
            backends={layer: redact(backend) for layer, backend in backends.items()},
            versions=dict(self._versions),
        )
