import pytest
import torch
import triton
import triton.language as tl

from vrepro_backends.emulation.interpreter import builder
from vrepro_backends.emulation.interpreter.launch import run
from vrepro_backends.events import UntestableError

exp = tl.exp


def launch(kernel, grid, *args, **kwargs):
    run(kernel, *args, grid=grid, warmup=False, **kwargs)


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@triton.jit
def multiply_add(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(x + at, mask=at < count), tl.load(y + at, mask=at < count)
    tl.store(out + at, a * b + a, mask=at < count)


@pytest.mark.parametrize("count", [5, 1000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_arithmetic_rounds_as_torch_does_and_masks_hold(dtype, count):
    x, y = noise(2, 1024, dtype=dtype)
    out = torch.zeros_like(x)
    launch(multiply_add, (8,), x, y, out, count, BLOCK=128, num_warps=4)
    assert torch.equal(out[:count], (x * y + x)[:count])
    assert not out[count:].any()


@triton.jit
def copy(source, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + at))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_fp8_rounds_to_nearest_and_saturates(dtype):
    source, out = noise(512) * 200, torch.empty(512, dtype=dtype)
    launch(copy, (1,), source, out, BLOCK=512)
    limit = torch.finfo(dtype).max
    assert source.abs().max() > limit
    assert torch.equal(out.float(), source.clamp(-limit, limit).to(dtype).float())


@triton.jit
def count_then_branch(counts, lengths, total):
    program = tl.program_id(0)
    tl.store(counts + program, tl.load(counts + program) + 1)
    tl.atomic_add(total, 1)
    if program % 3 == 0 and program > 0:
        return
    for step in range(program, program + tl.load(lengths + program)):
        tl.store(counts + program, tl.load(counts + program) + step)


def test_programs_that_part_ways_still_store_exactly_once():
    lengths = [2, 0, 3, 9, 2, 1, 9, 3]
    counts, total = torch.zeros(8, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    launch(count_then_branch, (8,), counts, torch.tensor(lengths), total)
    expected = [1 + (0 if p in (3, 6) else sum(range(p, p + n))) for p, n in enumerate(lengths)]
    assert counts.tolist() == expected
    assert total.item() == 8


@triton.jit
def softmax_of_product(x, y, out, best, N: tl.constexpr):
    matrix = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    at = matrix * N * N + tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    scores = tl.dot(tl.load(x + at), tl.load(y + at).T)
    weights = exp(scores - tl.max(scores, axis=1, keep_dims=True))
    tl.store(out + at, weights / tl.sum(weights, axis=1)[:, None])
    tl.store(best + matrix * N + tl.arange(0, N), tl.argmax(scores, axis=1))


@pytest.mark.parametrize("max_elements", [builder.MAX_ELEMENTS, 600])
def test_dot_and_reductions_however_the_grid_is_cut(monkeypatch, max_elements):
    monkeypatch.setattr(builder, "MAX_ELEMENTS", max_elements)
    x, y = noise(2, 6, 16, 16, dtype=torch.bfloat16)
    out, best = torch.empty(6, 16, 16), torch.empty(6, 16, dtype=torch.int32)
    launch(softmax_of_product, lambda arguments: (2, arguments["N"] - 13), x, y, out, best, N=16)
    scores = x.float() @ y.float().mT
    torch.testing.assert_close(out, scores.softmax(dim=-1))
    assert torch.equal(best.long(), scores.argmax(dim=-1))


@triton.jit
def larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def scans(x, sums, highs, ordered, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    row = tl.load(x + at)
    tl.store(sums + at, tl.cumsum(row, reverse=True))
    tl.store(highs + at, tl.associative_scan(row, 0, larger))
    tl.store(ordered + at, tl.sort(row))


def test_scans_and_sorting():
    x = noise(3, 32)
    sums, highs, ordered = torch.empty(3, 3, 32)
    launch(scans, (3,), x, sums, highs, ordered, N=32)
    torch.testing.assert_close(sums, x.flip(1).cumsum(1).flip(1))
    assert torch.equal(highs, x.cummax(1).values)
    assert torch.equal(ordered, x.sort().values)


@triton.jit
def draw(out, seed, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + at, tl.rand(seed, at))


def test_random_numbers_are_those_of_tritons_own_interpreter():
    from triton.runtime.interpreter import GridExecutor

    ours, theirs = torch.empty(2, 4 * 64)
    launch(draw, (4,), ours, 7, N=64)
    GridExecutor(draw.rewrite(), draw.arg_names, (4,))(theirs, 7, N=64)
    assert torch.equal(ours, theirs)


@triton.jit
def assembly(out):
    tl.store(out, tl.inline_asm_elementwise("nop", "=r", [], dtype=tl.int32, is_pure=True, pack=1))


def test_a_kernel_that_cannot_be_interpreted_is_untestable_and_named():
    with pytest.raises(UntestableError, match="assembly cannot be interpreted"):
        launch(assembly, (1,), torch.zeros(1, dtype=torch.int32))
