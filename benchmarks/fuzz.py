"""Fuzz one of the two parsers with Atheris, which is not among the project's dependencies.

    uv pip install --python .venv/bin/python --target /tmp/atheris atheris
    PYTHONPATH=/tmp/atheris:. .venv/bin/python benchmarks/fuzz.py explain|import FOLDER [SECONDS]

FOLDER holds the corpus, seeded from the tests, and any input that crashed or took over ten seconds.
"""

import contextlib
import json
import sys
from pathlib import Path

import atheris

SCHEMA = ("load", "layers", "schema", "values", "flags", "files", "yaml_text")  # not under test here

with atheris.instrument_imports(include=["vrepro"], exclude=[f"vrepro.scenario.{name}" for name in SCHEMA]):
    from vrepro.diagnose import LogReader, UnreadableLog, diagnose_bytes
    from vrepro.errors import InputError
    from vrepro.importer import import_paste
    from vrepro.text import printable


def explain(data: bytes) -> None:
    with contextlib.suppress(UnreadableLog):
        diagnosis = diagnose_bytes(data, failed=len(data) % 2 == 1)
        json.dumps(vars(diagnosis.facts), allow_nan=False)
        if cause := diagnosis.cause:
            assert "\n" not in cause.title
            assert printable(cause.title + cause.excerpt) == cause.title + cause.excerpt
    reader = LogReader()
    for start in range(0, len(data), 97):
        reader.feed(data[start : start + 97])


def paste(data: bytes) -> None:
    with contextlib.suppress(InputError):
        assert import_paste(data).scenario["model"]


def seeds(parser: str) -> list[str]:
    if parser == "explain":
        from tests.harness.diagnose.failing_logs import FAILURES
        from tests.harness.diagnose.healthy_logs import HEALTHY

        return [*HEALTHY.values(), *(failure.log for failure in FAILURES.values())]
    from tests.harness.importer.test_import import SAME, SCRIPT

    return [*SAME.values(), SCRIPT.format(value="'a b'")]


def main(parser: str, folder: str, seconds: str = "600") -> None:
    corpus = Path(folder) / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds(parser)):
        (corpus / f"seed-{number}").write_text(seed)
    options = [f"-max_total_time={seconds}", "-timeout=10", "-max_len=6000", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], str(corpus), *options], {"explain": explain, "import": paste}[parser])
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
