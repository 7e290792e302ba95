"""What the memory check adds to `glm-prefill-16k`. Exits 1 if that is more than 15%."""

import argparse
import statistics
import sys

from runs import run

MOST_ADDED = 0.15


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--backend", default="upstream")
    options = parser.parse_args()
    ratios = []
    for pair in range(options.pairs):
        whole, steps = {}, {}
        for is_on in (True, False)[:: -1 if pair % 2 else 1]:  # so that a drift favours neither
            result = run("glm-prefill-16k", "--backend", options.backend, "--set", f"memory_check={is_on}")
            whole[is_on], steps[is_on] = result["seconds"], sum(step["seconds"] for step in result["steps"])
        print(*(f"{'on' if on else 'off'}: {whole[on]:.1f} s, steps {steps[on]:.1f} s;" for on in whole))
        ratios.append(whole[True] / whole[False])
    added = statistics.median(ratios) - 1
    print(
        f"The check adds {added:.1%} on {result['hardware']['cores']} cores of {result['hardware']['cpu']}."
    )
    return int(added > MOST_ADDED)


if __name__ == "__main__":
    sys.exit(main())
