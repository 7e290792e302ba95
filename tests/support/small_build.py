"""The files in which a vLLM describes itself, for one with a few settings and two recipes."""

from vrepro.importer.known import Known
from vrepro.importer.recipe_scenarios import Recipes
from vrepro.importer.vocabulary import Vocabulary

RECIPE = """\
meta:
  hardware: {mi325x: unsupported, mi355x: verified}
model:
  model_id: "acme/Big-9"
  base_args: ["--trust-remote-code", "--chat-template", "examples/big.jinja", "--block-size=16"]
  base_env:
features:
  reasoning: {args: ["--reasoning-parser", "big"]}
  spec_decoding:
    modes:
      mtp: {args: ["--speculative-config", '{"method": "mtp"}']}
      ngram: {args: ["--speculative-config.method", "ngram"], variants: [fp8]}
opt_in_features: [spec_decoding]
variants:
  default: {precision: bf16, vram_minimum_gb: 1800}
  nvfp4: {model_id: "other/Big-9-NVFP4", precision: nvfp4, vram_minimum_gb: 450}
  fp8:
    model_id: "acme/Big-9-FP8"
    precision: fp8
    vram_minimum_gb: 700
    tp: {mi300x: 4}
    hardware_overrides:
      mi300x: {extra_args: ["--block-size", "1"]}
compatible_strategies: [single_node_tp, single_node_dep, multi_node_tp]
hardware_overrides:
  hopper: {extra_args: ["--enforce-eager"]}
  amd:
    extra_args: ["--block-size", "64", "--moe-backend", "aiter"]
    extra_env: {VLLM_ROCM_USE_AITER: "1", HSA_NO_SCRATCH_RECLAIM: 1, NCCL_IB_HCA: $NCCL_IB_HCA}
strategy_overrides:
  single_node_dep:
    hardware_overrides:
      amd: {extra_env: {VLLM_ROCM_USE_AITER: "1"}}
"""
ENVS = """\
if TYPE_CHECKING:
    VLLM_ROCM_USE_AITER: bool = False
    VLLM_ROCM_USE_AITER_MOE: bool = True
    VLLM_ALLOW_INSECURE_SERIALIZATION: bool = False
    VLLM_NO_USAGE_STATS: bool = False
    VLLM_PORT: int | None = None
    VLLM_CACHE_ROOT: str = "~/.cache/vllm"
    VLLM_PLUGINS: list[str] | None = None
    VLLM_KV_CACHE_LAYOUT: str | None = None
variables = {"VLLM_KV_CACHE_LAYOUT": env_with_choices("VLLM_KV_CACHE_LAYOUT", None, ["NHD", "HND"])}
"""
CONFIG = """\
CacheDType = Literal["auto", "fp8", "fp8_e4m3"]
class CUDAGraphMode(enum.Enum):
    PIECEWISE = 1
    FULL = 2
    FULL_DECODE_ONLY = (FULL, 0)
class AttentionBackendEnum(Enum):
    TRITON_ATTN = "a.B"
    ROCM_AITER_FA = "a.C"
class CacheConfig:
    cache_dtype: CacheDType = "auto"
class PassConfig:
    fuse_norm: bool = None
class CompilationConfig:
    cudagraph_mode: CUDAGraphMode = None
    max_cudagraph_capture_size: int | None = None
    pass_config: PassConfig = None
    custom_ops: list[str] = []
    cache_dir: str = ""
    inductor_passes: dict[str, str] = {}
class SpeculativeConfig:
    method: Literal["mtp", "ngram"] | None = None
    model: str | None = None
    num_speculative_tokens: int = None
class ProfilerConfig:
    profiler: Literal["torch"] | None = None
"""
FLAGS = {
    "int": "tensor-parallel-size data-parallel-size block-size max-model-len max-num-seqs seed nnodes",
    "bool": "enforce-eager enable-expert-parallel enable-prefix-caching trust-remote-code",
    "str": "reasoning-parser worker-cls download-dir chat-template tokenizer served-model-name",
    "dict[str, Any]": "speculative-config hf-overrides",
    "CompilationConfig": "compilation-config",
    "ProfilerConfig": "profiler-config",
    "AttentionBackendEnum | None": "attention-backend",
    "Literal['auto', 'aiter', 'triton']": "moe-backend",
    "str | Literal['mp', 'ray']": "distributed-executor-backend",
}
ARGUMENTS = "\n".join(
    [
        "class EngineArgs:",
        *(f"    {name.replace('-', '_')}: {kind}" for kind in FLAGS for name in FLAGS[kind].split()),
        "class AsyncEngineArgs(EngineArgs): ...",
        "cache_kwargs = get_kwargs(CacheConfig)",
        "group.add_argument('--kv-cache-dtype', **cache_kwargs['cache_dtype'])",
        *(f"group.add_argument('--{name}')" for names in FLAGS.values() for name in names.split()),
    ]
)
FILES = {
    "vllm/envs.py": ENVS,
    "vllm/config/all.py": CONFIG,
    "vllm/engine/arg_utils.py": ARGUMENTS,
    "recipes/models/acme/Big-9.yaml": RECIPE,
    "recipes/models/acme/Small-1.yaml": "model:\n  model_id: acme/Small-1\n",
}


def small_build(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def small_known(folder):
    return Known(Vocabulary(small_build(folder)), Recipes(folder))
