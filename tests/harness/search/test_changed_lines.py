"""Which lines an edit changes, and whether a trace shows that they ran."""

import sys
from textwrap import dedent

import pytest

from vrepro.search.lines.changed import changed_lines

BEFORE = dedent('''\
    """About the file."""
    LIMIT = 4

    def route(scores, scale=1, *, fused=False):
        """About the function."""
        if fused:
            scores = scores[:LIMIT]
            scores = scores + [0]
        else:
            scores = sorted(
                scores,
                reverse=True,
            )
        try:
            scores = [score * scale for score in scores]
            scores = scores[::-1]
        except Exception:
            pass
        return (
            scores
            if scores
            else None
        )

    def unused():
        return 1

    route([2, 1])
    ''')


def judged(old, new):
    """Each changed line's number, with whether it ran."""
    assert old in BEFORE
    text, ran = BEFORE.replace(old, new), set()

    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_filename == "vllm/x.py":
            ran.add(frame.f_lineno)
        return trace

    usual = sys.gettrace()
    sys.settrace(trace)
    try:
        exec(compile(text, "vllm/x.py", "exec"), {})
    finally:
        sys.settrace(usual)
    lines = changed_lines("vllm/x.py", BEFORE, text)
    return {line.number: line.ran_in({"vllm/x.py": ran}, passed=True) for line in lines}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("About the function", "Other words", {}),
        ("LIMIT = 4", "LIMIT = (4)  # why", {}),
        ("LIMIT = 4", "LIMIT = 5", {2: True}),
        ("[:LIMIT]", "[:limit]", {7: False}),
        ("reverse=True", "reverse=False", {12: True}),
        ("else None", "else []", {22: False}),  # Its statement ran, but not this arm.
        ("scale=1", "scale=2", {4: True}),
        ("def unused()", "def unused(size=0)", {25: False}),  # The `def` ran at import; the function did not.
        ("            reverse=True,\n", "", {12: True}),  # A dropped argument counts as its call.
        ("        scores = scores + [0]\n", "", {7: False}),  # And not as the `else` that follows.
        ("        scores = scores[:LIMIT]\n", "", {7: False}),
        ("def unused():\n    return 1\n\n", "", {25: True}),
        ("score * scale", "score * scales", {15: False}),  # It raised, and the error was swallowed.
    ],
)
def test_a_changed_line_counts_as_run_only_if_it_did(old, new, expected):
    assert judged(old, new) == expected


def test_what_only_the_compiler_refuses_is_a_syntax_error():
    with pytest.raises(SyntaxError):
        changed_lines("vllm/x.py", "x = 1\n", "x = 1\nreturn x\n")
