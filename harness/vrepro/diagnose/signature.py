"""Titles fit for a screen, and signatures that outlive pids, addresses, sizes and paths."""

import hashlib
import re
from collections.abc import Iterable

from vrepro.diagnose.model import Cause, Kind
from vrepro.digests import digest
from vrepro.redaction import redact
from vrepro.text import printable

LONGEST_TITLE = 300
LONGEST_EXCERPT = 8000

# What changes between two runs of one bug, in the order of replacement.
_VOLATILE = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\b[a-z]{2,8}://\S+", "URL"),
        (r"(?<![\w.~/+@-])[\w.~+@-]*(?:/[\w.+@=-]+){2,}/?|(?<![\w/])/[\w.-]+", "PATH"),
        (r"\b(?:chatcmpl|cmpl|req|resp|embd)[-_](?=[\w-]*\d)[\w-]+", "ID"),
        (r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", "ID"),
        (r"\b0x[0-9a-f]+\b|(?<![a-z0-9])(?=[a-f]*\d)[0-9a-f]{8,}(?![a-z0-9])", "0"),
        (r"\bv?\d+\.\d+\.\d+[\w.+]*", "0"),
        (r"(?<![a-z])(rank|tp|dp|pp|ep|gpu|node|worker|layer|pid|psm)[_-]?\d+", r"\1"),
        (r"\bgfx\d\w+", "gfx"),
        (r"(?<![a-z_\d])-?\d+(?:[.,]\d+)*(?:e[+-]?\d+)?(?:x\d+)*", "0"),
        (r"\b0 ?(?:[kmgt]i?b|bytes?|ms|s|seconds?|minutes?)\b", "0"),
        (r"\b0(?:, ?0)+\b,?", "0"),
        (r"\b(?:hip|rocm)(?=\b|error|blas|malloc|graph|stream)", "cuda"),
        (r"\b(?:cudablas|rocblas)", "cublas"),
        (r"\brccl", "nccl"),
        (r"\battentionbackendenum\.|\b_backend\.", ""),
        (r"[\s'\"`]+", " "),
    )
]


def normalise(text: str) -> str:
    text = text[:1000].lower()
    for pattern, replacement in _VOLATILE:
        text = pattern.sub(replacement, text)
    return text.strip(" .!")


def narrowed(signature: str, place: str | None) -> str:
    """A signature that tells a failure from the same one in another place."""
    return digest([signature, place])[: len(signature)] if place else signature


def make_cause(
    kind: Kind,
    title: str,
    *,
    excerpt: str = "",
    ranks: Iterable[int] = (),
    identity: str | None = None,
    files: Iterable[str] = (),
) -> Cause:
    """A cause whose signature comes from `identity`, or else from its title."""
    title = " ".join(redact(printable(title)).split())
    essence = normalise(title if identity is None else redact(printable(identity)))
    return Cause(
        kind=kind,
        title=title if len(title) <= LONGEST_TITLE else title[: LONGEST_TITLE - 1] + "…",
        signature=hashlib.sha256(f"{kind}\n{essence}".encode()).hexdigest()[:12],
        ranks=sorted(set(ranks)),
        excerpt=redact(printable(excerpt))[:LONGEST_EXCERPT],
        files=[redact(printable(file)) for file in files],
    )
