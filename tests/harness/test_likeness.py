"""The comparison by which `benchmarks/graph_modes.py` holds graph modes against eager mode."""

import pytest

from benchmarks.likeness import is_alike, likeness


def replies(changed_step=None, **changes):
    return [
        {"step": step, "index": 0, "token_ids": [1, 2], "logprobs": [-1.0, -2.0]}
        | (changes if step == changed_step else {})
        for step in ("prefill-cold", "padded", "mixed", "queued")
    ]


@pytest.mark.parametrize(
    ("step", "alike", "exact"),
    [("prefill-cold", False, False), ("padded", True, False), ("queued", True, False), ("mixed", True, True)],
)
def test_another_token_is_allowed_only_where_shapes_or_batches_may_differ(step, alike, exact):
    groups = likeness(replies(step, token_ids=[1, 3]), replies())
    assert (is_alike(groups), is_alike(groups, exact=True)) == (alike, exact)


def test_far_logprobs_and_empty_replies_are_not_alike():
    assert not is_alike(likeness(replies("mixed", logprobs=[-1.4, -2.4]), replies()))
    empty = [*replies("prefill-cold", token_ids=[], logprobs=[]), replies()[0] | {"step": "fits-128"}]
    assert not is_alike(likeness(empty, empty))
