"""Triages the sample reports as whole commands, as far as the fix, and prints each one's time.

Exits 1 if one is not reproduced, names another fix or takes over 10 minutes. Run it twice, so that the
caches are warm.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runs import VREPRO

REPORTS = Path(__file__).parents[1] / "examples/reports"
MOST_SECONDS = 600
# Each report, its model's config and its fix.
ROWS = {
    "glm-boot": ("glm-5.3-flash", "0.31.0"),
    "sparse-metadata": ("glm-5", "0.27.0"),
    "turboquant": ("llama-3-8b", "0.31.0"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `vrepro triage`.")
    parser.add_argument("--report", action="append", choices=list(ROWS))
    options, arguments = parser.parse_known_args()
    is_well = True
    for name in options.report or ROWS:
        config, fix = ROWS[name]
        with tempfile.TemporaryDirectory() as store:
            command = [VREPRO, "triage", REPORTS / f"{name}.md", "--hf-config", REPORTS / config, "--json"]
            command += ["--until", "fix", "--results", store, *arguments]
            started = time.monotonic()
            answer = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
            seconds = time.monotonic() - started
        outcome, fixed_in, runs = answer.get("outcome"), answer.get("fixed_in"), len(answer.get("runs", ()))
        print(
            f"{name}: {outcome} on {answer.get('build')}, fixed in {fixed_in}; {runs} runs, {seconds:.0f} s"
        )
        is_well &= (outcome, fixed_in) == ("reproduced", fix) and seconds <= MOST_SECONDS
    return int(not is_well)


if __name__ == "__main__":
    sys.exit(main())
