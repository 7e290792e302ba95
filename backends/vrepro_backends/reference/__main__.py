"""`python -m vrepro_backends.reference URL`: exits with 0, 1 on a wrong output, or 125 if it cannot tell."""

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path

from vrepro_backends import events

from .check import Report, Request, check
from .protocol import ROUTER_VARIABLE
from .traffic import Client, RequestError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m vrepro_backends.reference", description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--flags", type=json.loads, default={}, help="the server's, as JSON")
    parser.add_argument("--texts", type=json.loads, default=[], help="more prompts, as JSON")
    parser.add_argument("--reference", choices=("auto", "transformers", "plain"), default="transformers")
    parser.add_argument("--python", default=sys.executable, help="the build's, for vLLM's plain paths")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--report", type=Path, default=Path(os.devnull), help="made empty once the server is done"
    )
    arguments = parser.parse_args()
    try:
        client = Client(arguments.url, os.environ.get("VLLM_API_KEY", ""))
        asked = Request(
            arguments.reference,
            arguments.flags,
            arguments.texts,
            arguments.seed,
            arguments.python,
            *os.environ.get(ROUTER_VARIABLE, "").split(),
        )
        report = check(client, asked, arguments.report.touch)
    except RequestError as error:
        report = Report(failure=f"a request failed: {error}", refusal=(error.status, str(error)))
    arguments.report.write_text(json.dumps(dataclasses.asdict(report)))
    for sentence in report.unchecked:
        events.unchecked(sentence)
        events.deviation(sentence)
    print(
        *report.lines,
        *report.unchecked,
        report.failure or report.untestable or "no difference found",
        sep="\n",
    )
    sys.exit(1 if report.failure else 125 if report.untestable else 0)


if __name__ == "__main__":
    main()
