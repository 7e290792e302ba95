"""Whether AITER has tuned a GEMM. With --aiter its own tables say so, and without them no shape is tuned."""

import csv
import functools
import os
import tempfile
from pathlib import Path
from typing import Any

from ..config import config, described_gpu
from ..inventions import note_guess
from .table import AITER

_UNTUNED = "AITER's tuning (no shape was taken to be tuned; --aiter pinned reads its tables)"
_A8W8 = "aiter.ops.gemm_op_a8w8"

AITER.guess("supports_dsv4_i384_fhmoe", False, _UNTUNED)
AITER.guess("get_mxscale_bpreshuffle_config", None, _UNTUNED, _A8W8)
AITER.guess("lookup_mxscale_bmm_config", None, _UNTUNED)


def _files(folder: str, pattern: str) -> list[Path]:
    if not (tree := config().aiter_tables):
        note_guess(_UNTUNED)
        return []
    return sorted(Path(tree, "aiter", folder).rglob(pattern))


@functools.cache
def _merged(files: tuple[Path, ...]) -> str:
    """One file with the rows of a table and those of its models, as AITER makes it."""
    rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    with tempfile.NamedTemporaryFile("w", suffix=".csv", delete=False) as merged:
        writer = csv.DictWriter(
            merged, list(dict.fromkeys(key for row in rows for key in row if key)), extrasaction="ignore"
        )
        writer.writeheader()
        writer.writerows(rows)
    return merged.name


class TuningTables:
    def __getattr__(self, name: str) -> str:
        if not name.endswith("_FILE"):
            raise AttributeError(name)
        table = name.removeprefix("AITER_CONFIG_GEMM_").removesuffix("_FILE").lower()
        files = _files("configs", f"*{table.replace('a4w4', 'a4w4_blockscale')}_tuned_gemm*.csv")
        return _merged(tuple(files)) if files else os.devnull


@functools.cache
def _shapes(table: str) -> dict[tuple[int, int], dict[str, str]]:
    """A row for each N and K. AITER pads M to a size that has one."""
    gpu = described_gpu()
    ours = {"gfx": gpu.architecture, "cu_num": str(gpu.compute_units)}
    rows = csv.DictReader(Path(table).read_text().splitlines())
    return {
        (int(row["N"]), int(row["K"])): row
        for row in rows
        if row["N"].isdecimal()
        and all(row.get(key) in (value, "", None) for key, value in ours.items())
        and "int8" not in (row.get("q_dtype_w") or "")
    }


def _of_8_bits(M: int, N: int, K: int, q_dtype_w: Any, tuned_file: str) -> dict[str, str] | None:
    return _shapes(tuned_file).get((N, K))


def _of_4_bits(M: int, N: int, K: int) -> dict[str, str] | None:
    return _shapes(TuningTables().AITER_CONFIG_GEMM_A4W4_FILE).get((N, K))


def _of_triton(name: str, M: int, N: int, K: int, B: int | None = None) -> tuple[dict[str, Any], bool]:
    """A tuned shape has a file of its own, whose name or folder has the GPU's."""
    files = _files("ops/triton/configs", f"*{name}-*N={N}-K={K}.json")
    sizes = (f"{name}-N=", f"{name}-B={B}-N=")
    gpu = described_gpu().architecture
    return {}, any(gpu in str(file) and file.name.removeprefix(f"{gpu}-").startswith(sizes) for file in files)


AITER.constant("AITER_CONFIGS", TuningTables(), _A8W8)
AITER.constant("get_GEMM_config_with_quant_type", _of_8_bits, _A8W8)
AITER.constant("get_GEMM_config", _of_4_bits, "aiter.ops.gemm_op_a4w4")
AITER.constant("get_gemm_config", _of_triton, "aiter.ops.triton.utils.gemm_config_utils")
