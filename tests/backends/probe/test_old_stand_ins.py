"""Stand-ins that only old releases call."""

import torch


def test_the_paged_logits_of_old_releases_add_up_to_those_of_new_ones():
    from aiter.ops.triton import pa_mqa_logits

    from vrepro_backends.ops import index_cache

    torch.manual_seed(0)
    cache = torch.zeros(8, 1, 132, dtype=torch.uint8)
    index_cache.write_keys(cache, torch.arange(8), *index_cache.quantize(torch.randn(8, 128)), False)
    inputs = (torch.randn(2, 1, 4, 128).to(torch.float8_e4m3fn), cache[:, :, None], torch.rand(2, 4))
    pages = (torch.tensor([4, 4]), torch.arange(8).view(2, 4), 4)
    whole, by_head = torch.zeros(2, 4), torch.zeros(4, 2, 4)

    pa_mqa_logits.deepgemm_fp8_paged_mqa_logits(*inputs, whole, *pages)
    pa_mqa_logits.deepgemm_fp8_paged_mqa_logits_stage1(*inputs, by_head, *pages)

    assert whole.any()
    torch.testing.assert_close(by_head.sum(0), whole)
