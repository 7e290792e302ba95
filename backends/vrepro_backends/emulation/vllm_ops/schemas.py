"""The schemas of vLLM's compiled ops, from the build's own C++ sources, as a ROCm build has them."""

import re
from collections.abc import Iterator
from pathlib import Path

_DEFINED = {"USE_ROCM"}
_OTHER_DEVICES = re.compile(r"/cpu/|rdna")
_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_DECLARATION = re.compile(
    r'TORCH_LIBRARY(?:_FRAGMENT|_EXPAND)?\(\s*(?:CONCAT\((\w+),\s*(\w+)\)|(\w+))|\.def\(\s*((?:"[^"]*"\s*)+)'
)


def _holds(condition: str) -> bool:
    """For conditions made of `defined`, `!`, `&&` and `||`. Any other is about CUDA's version."""

    def term(text: str) -> bool:
        match = re.fullmatch(r"[\s(]*(!?)\s*defined\s*\(?(\w+)[\s)]*", text)
        return bool(match) and (match[2] in _DEFINED) != bool(match[1])  # type: ignore[index]

    return any(all(map(term, either.split("&&"))) for either in condition.split("||"))


def for_rocm(source: str) -> str:
    """What the C preprocessor would keep."""
    kept, branches = [], []  # for each open `#if`: whether this branch is taken, and whether any was
    for line in _COMMENT.sub(lambda match: match[1] or "", source).replace("\\\n", "").splitlines():
        word, condition = re.match(r"\s*(#\s*\w+)?(.*)", line).groups("")  # type: ignore[union-attr]
        word = word.replace(" ", "")
        if word in ("#if", "#ifdef", "#ifndef"):
            holds = _holds({"#if": "", "#ifdef": "defined", "#ifndef": "!defined"}[word] + condition)
            branches.append((holds, holds))
        elif word in ("#else", "#elif"):
            was_taken = branches.pop()[1]
            holds = not was_taken and (word == "#else" or _holds(condition))
            branches.append((holds, holds or was_taken))
        elif word == "#endif":
            branches.pop()
        elif not word and all(is_taken for is_taken, _ in branches):
            kept.append(line)
    return "\n".join(kept)


def declarations(sources: Path) -> Iterator[tuple[str, str]]:
    """Each op's namespace and schema."""
    for file in sorted(sources.glob("csrc/**/*torch_bindings*.cpp")):
        path = f"/{file.relative_to(sources)}"
        if _OTHER_DEVICES.search(path):
            continue
        extension = {"rocm": "_rocm_C", "moe": "_moe_C"}.get(file.parent.name, "_C")
        namespace = extension
        for match in _DECLARATION.finditer(for_rocm(file.read_text())):
            if match[4] is None:
                namespace = "".join(match.groups("")[:3]).replace("TORCH_EXTENSION_NAME", extension)
            elif "(" in (schema := "".join(re.findall(r'"([^"]*)"', match[4]))):  # else C++ infers it
                yield namespace, schema
