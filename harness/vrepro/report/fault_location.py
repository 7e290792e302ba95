"""What the rerun of a memory fault showed, in words."""

from vrepro.records import FaultLocation


def rerun_outcome(location: FaultLocation) -> str:
    words = {
        "reproduced": "The fault came back with serialized launches.",
        "in_graph_replay": "The fault came back inside a graph replay, which is one launch of many kernels. "
        "If it also shows with --set flags.enforce-eager=true, locate that run.",
        "not_reproduced": "The fault did not come back with serialized launches: it may be a race, or flaky.",
        "other_failure": f"The rerun failed in another way: {location.title}",
        "untestable": f"The rerun could not be tested: {location.title}",
    }
    sentences = [words[location.outcome]]
    if location.outcome == "reproduced" and not location.kernel:
        hint = "; the stack ends at the call that reported it." if location.stack else " and no stack."
        sentences.append(f"The log names no kernel{hint}")
    if location.other_build:
        sentences.append(f"The build has changed since the first run; it is now {location.other_build}.")
    return " ".join(sentences)
