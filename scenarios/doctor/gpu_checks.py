"""The checks of `vrepro doctor --full` that need torch: `gpu_checks.py NAME`.

The last line of output says what was found. Exit code 125 means that the check does not apply here.
"""

import importlib
import importlib.util
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

# Without a GPU, two CPU devices serve to try the checks themselves.
DEVICES = [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu", "cpu"]
IS_ON_GPU = DEVICES[0] != "cpu"
HAS_AITER = bool(torch.version.hip and importlib.util.find_spec("aiter"))


def check_torch() -> str:
    platform = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"torch {torch.__version__} for {platform} finds {torch.cuda.device_count()} GPUs"


def require_granted_gpus() -> None:
    granted = (os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES") or "").split(
        ","
    )
    count = len(list(filter(None, granted)))
    assert torch.cuda.device_count() == count, f"torch finds {torch.cuda.device_count()} of {count} GPUs"


def check_sums() -> str:
    numbers = torch.arange(1 << 20) % 7
    for device in DEVICES:
        assert numbers.to(device).sum().item() == numbers.sum().item(), f"{device} adds wrongly"
        ones = torch.ones(256, 256, dtype=torch.bfloat16, device=device)
        assert (ones @ ones == 256).all(), f"{device} multiplies wrongly"
    return f"a sum and a matrix product are right on {', '.join(DEVICES)}"


def all_reduce(rank: int, store: str) -> None:
    if IS_ON_GPU:
        torch.cuda.set_device(rank)
    ranks, backend = len(DEVICES), "nccl" if IS_ON_GPU else "gloo"
    torch.distributed.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)
    for size in (1, 1 << 24):  # Small and large messages take different paths.
        values = torch.full((size,), rank + 1.0, device=DEVICES[rank])
        torch.distributed.all_reduce(values)
        assert (values == ranks * (ranks + 1) / 2).all(), f"rank {rank} got a wrong sum of {size} values"
    torch.distributed.destroy_process_group()


def check_collective() -> str:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(all_reduce, (f"{folder}/store",), nprocs=len(DEVICES))
    return f"an all-reduce is right on {len(DEVICES)} of {len(DEVICES)} ranks"


def check_aiter() -> str:
    if not HAS_AITER:
        print("this build has no AITER for ROCm")
        sys.exit(125)
    module = Path(os.environ["AITER_JIT_DIR"], "module_activation.so")
    if module.is_symlink():  # It leads to the prebuilt one, from a folder that is this run's own.
        module.unlink()
    import aiter

    values, started = torch.randn(8, 512, dtype=torch.bfloat16, device="cuda"), time.monotonic()
    aiter.silu_and_mul(out := values.new_empty(8, 256), values)
    gate, up = values.float().chunk(2, dim=1)
    torch.testing.assert_close(out.float(), torch.nn.functional.silu(gate) * up, atol=0.05, rtol=0.02)
    assert module.is_file(), f"AITER did not build {module}"
    return f"AITER built {module.stem} in {time.monotonic() - started:.0f} s, and it is right"


def compare_attention(ours, reference) -> None:
    q, cache = torch.randn(3, 16, 576).bfloat16(), torch.randn(16, 16, 576).bfloat16()
    slots = torch.rand(3, 256).argsort(dim=1)[:, :64].int()
    slots[0, 40:] = -1
    expected = reference.sparse_mla(q, cache, slots, 0.04)
    torch.testing.assert_close(ours.sparse_mla(q, cache, slots, 0.04), expected, atol=0.02, rtol=0.02)


def compare_indexer(ours, reference) -> None:
    from vrepro_backends.ops.index_cache import quantize

    is_gfx942 = IS_ON_GPU and "gfx942" in getattr(torch.cuda.get_device_properties(0), "gcnArchName", "")
    fp8 = torch.float8_e4m3fnuz if is_gfx942 else torch.float8_e4m3fn
    operands = (torch.randn(4, 32, 128).to(fp8), *quantize(torch.randn(200, 128), fp8), torch.randn(4, 32))
    operands += (torch.zeros(4).int(), torch.tensor([40, 100, 199, 200]).int())
    chosen = ours.indexer_topk(*operands, torch.zeros(4, 32).int()).long()
    logits = reference.indexer_logits(*operands)
    # By score, since rounding may swap two keys that are nearly equal.
    scores = logits.gather(1, chosen.clamp(min=0)).masked_fill(chosen < 0, -torch.inf).sort(descending=True)
    torch.testing.assert_close(scores.values, logits.topk(32).values, atol=0.5, rtol=0.01)


def compare_routing(ours, reference) -> None:
    arguments, settings = (torch.randn(4, 256), 8, 8, 4), {"bias": torch.randn(256) / 10, "routed_scale": 2.5}
    answers = (module.grouped_topk(*arguments, **settings) for module in (ours, reference))
    by_expert = (torch.zeros(4, 256).scatter(1, ids.long(), weights) for weights, ids in answers)
    torch.testing.assert_close(*by_expert, atol=1e-3, rtol=1e-3)


def compare_paged_attention(ours, reference) -> None:
    """Dense and plain MLA, each over a decode and a prefill."""
    batch = torch.randperm(16).view(2, 8).int(), torch.tensor([0, 1, 21]).int(), torch.tensor([100, 70]).int()
    dense = torch.randn(21, 8, 128).bfloat16(), *torch.randn(2, 16, 16, 1, 128).bfloat16()
    latent = torch.randn(21, 16, 576).bfloat16(), torch.randn(16, 16, 576).bfloat16()
    for name, inputs in (("paged_attention", dense), ("paged_mla", latent)):
        answers = (
            getattr(module, name)(*inputs, *batch, 0.04, decode_tokens=1) for module in (ours, reference)
        )
        torch.testing.assert_close(*answers, atol=0.02, rtol=0.02)


def check_kernels() -> str:
    torch.set_default_device(DEVICES[0])
    comparisons = {"sparse_mla": compare_attention, "indexer": compare_indexer, "routing": compare_routing}
    modules = {"Triton": ("triton.{}", comparisons | {"attention": compare_paged_attention})}
    modules |= {"AITER": ("aiter_calls", comparisons)} if HAS_AITER else {}
    wrong = []
    for implementation, (module, ops) in modules.items():
        for op, compare in ops.items():
            torch.manual_seed(0)
            try:
                compare(
                    *(
                        importlib.import_module(f"vrepro_backends.ops.{name}")
                        for name in (module.format(op), op)
                    )
                )
            except AssertionError as error:
                print(f"{implementation}'s {op}: {error}")
                wrong.append(f"{implementation}'s {op}")
    assert not wrong, f"not as the torch reference: {', '.join(wrong)}"
    agreeing = (f"{', '.join(ops)} in {implementation}" for implementation, (_, ops) in modules.items())
    return f"these agree with their references: {'; '.join(agreeing)}"


if __name__ == "__main__":
    require_granted_gpus()
    print(globals()[f"check_{sys.argv[1]}"]())
