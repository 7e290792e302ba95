"""Compare a miniature's logprobs in vLLM with those of transformers, and explain the outliers.

    python tests/backends/bundled/parity.py MODEL_FOLDER [--engine JSON] > figures.json

Run it with the Python of a build. Each figure is the absolute error against transformers in fp32:

    vllm          vLLM in bf16: batched, chunked prefill, then decode
    bf16          transformers itself in bf16, which is what bf16 noise means
    vllm_same     `vllm`, when the fp32 model is made to take vLLM's experts and attended positions
    bf16_same     the same for `bf16`
    vllm_experts  `vllm`, when it is made to take vLLM's experts only

A discrete choice that flips at a near-tie moves a logprob far more than rounding does. If that is the
only cause of the outliers, they are gone from `vllm_same`. The last three figures check the choices
themselves against those that the fp32 model would have made.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

PROMPT_LENGTHS = (37, 301, 420, 158)
NEW_TOKENS = 24
CHUNK = 256
FIRST_ID, LAST_ID = 100, 256

Choices = dict[tuple[str, int], torch.Tensor]  # by kind and layer, a row for each position


def layer_of(name: str) -> int:
    return int(name.split("layers.")[1].split(".")[0])


def vocabulary(request: int) -> list[int]:
    """No two requests share a token, so a token tells whose row it is in any batch."""
    return list(range(FIRST_ID + request, LAST_ID, len(PROMPT_LENGTHS)))


class Recorder:
    """Notes which experts and which positions vLLM's layers choose for each token."""

    def __init__(self) -> None:
        self.rows: Any = defaultdict(lambda: defaultdict(dict))  # request, kind and layer, position
        self.batch: list[tuple[int, int]] = []

    def attach(self, model: torch.nn.Module) -> None:
        model.register_forward_pre_hook(self._start_step, with_kwargs=True)
        for name, module in model.named_modules():
            if hasattr(getattr(module, "router", None), "select_experts"):
                self._watch_router(module.router, layer_of(name))
            if name.endswith("self_attn") and getattr(module, "indexer", None):
                self._watch_attention(module, layer_of(name))

    def _start_step(self, _: Any, __: Any, inputs: dict[str, torch.Tensor]) -> None:
        requests = (inputs["input_ids"] - FIRST_ID) % len(PROMPT_LENGTHS)
        self.batch = list(zip(requests.tolist(), inputs["positions"].tolist(), strict=True))

    def _note(self, key: tuple[str, int], rows: torch.Tensor) -> None:
        for (request, position), row in zip(self.batch, rows.long().cpu(), strict=False):
            self.rows[request][key][position] = row

    def _watch_router(self, router: Any, layer: int) -> None:
        select = router.select_experts

        def watched(*args: Any, **kwargs: Any) -> Any:
            weights, ids = select(*args, **kwargs)
            self._note(("experts", layer), ids[:, : router.top_k])
            return weights, ids

        router.select_experts = watched

    def _watch_attention(self, attention: Any, layer: int) -> None:
        buffer = attention.indexer.topk_indices_buffer
        attention.register_forward_hook(
            lambda *_: self._note(("positions", layer), buffer[: len(self.batch)])
        )

    def choices(self, request: int, length: int) -> Choices:
        return {
            key: torch.stack([rows[p] for p in range(length)]) for key, rows in self.rows[request].items()
        }


def run_vllm(model: Path, engine: dict[str, Any]) -> list[tuple[torch.Tensor, torch.Tensor, Choices]]:
    """For each request: its tokens, the logprob of each after the first, and the choices made."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the recorder is in the model's process
    from vllm import LLM, SamplingParams

    settings = {"max_model_len": 1024, "max_num_batched_tokens": CHUNK, "max_num_seqs": 8} | engine
    settings["compilation_config"] = {"cudagraph_mode": "NONE"}  # A replay calls no hook.
    llm, recorder = LLM(str(model), **settings), Recorder()
    llm.apply_model(recorder.attach)
    generator = torch.Generator().manual_seed(0)
    prompts, sampling = [], []
    for request, length in enumerate(PROMPT_LENGTHS):
        own = vocabulary(request)
        picks = torch.randint(len(own), (length,), generator=generator)
        prompts.append({"prompt_token_ids": [own[pick] for pick in picks]})
        sampling.append(
            SamplingParams(
                temperature=0, max_tokens=NEW_TOKENS, logprobs=0, prompt_logprobs=0, allowed_token_ids=own
            )
        )
    results = []
    for request, output in enumerate(llm.generate(prompts, sampling, use_tqdm=False)):
        tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids]
        tables = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
        logprobs = [table[token].logprob for table, token in zip(tables, tokens[1:], strict=True)]
        results.append(
            (torch.tensor(tokens), torch.tensor(logprobs), recorder.choices(request, len(logprobs)))
        )
    return results


class Reference:
    """The model in transformers, which notes its own choices and can be made to take others."""

    def __init__(self, model: Path, dtype: torch.dtype) -> None:
        # The body and the head apart, because Glm5Next has no causal class for text alone.
        self.body, loading = transformers.AutoModel.from_pretrained(
            model, dtype=dtype, attn_implementation="eager", output_loading_info=True
        )
        if loading["missing_keys"]:
            sys.exit(f"transformers found no weights in {model} for {sorted(loading['missing_keys'])}")
        self.head = load_file(model / "model.safetensors")["lm_head.weight"].to(dtype)
        self.forced: Choices = {}
        self.own: Choices = {}
        self.margins: list[torch.Tensor] = []  # by how much each forced expert missed being chosen
        self.overlaps: list[float] = []  # for each query, the share of its own positions among the forced
        for name, module in self.body.named_modules():
            hook = (
                self._route
                if name.endswith("mlp.gate")
                else self._index
                if name.endswith("indexer")
                else None
            )
            if hook:
                module.register_forward_hook(lambda m, _, out, hook=hook, n=name: hook(m, out, layer_of(n)))

    def _route(self, gate: Any, output: Any, layer: int) -> Any:
        logits, _, own = output
        self.own["experts", layer] = own
        if (ids := self.forced.get(("experts", layer))) is None:
            return output
        scores = logits.sigmoid()
        self.margins.append(_margins(scores + gate.e_score_correction_bias, ids, own, gate.num_group))
        weights = scores.gather(1, ids)
        return logits, weights / weights.sum(1, keepdim=True) * gate.routed_scaling_factor, ids

    def _index(self, indexer: Any, output: torch.Tensor, layer: int) -> torch.Tensor:
        self.own["positions", layer] = output[0].long()
        if (rows := self.forced.get(("positions", layer))) is None:
            return output
        for own, taken in zip(output[0, indexer.index_topk :], rows[indexer.index_topk :], strict=True):
            self.overlaps.append(torch.isin(own[own >= 0], taken).float().mean().item())
        # While a query sees no more than top-k positions there is no choice, and vLLM may not note one.
        early = torch.arange(len(rows))[:, None]
        everything = torch.arange(rows.shape[1]).minimum(early)
        rows = torch.where(rows < 0, rows.amax(dim=1, keepdim=True), rows)  # transformers builds a mask
        return torch.where(early < indexer.index_topk, everything, rows)[None].to(output.dtype)

    @torch.no_grad()
    def logprobs(self, tokens: torch.Tensor, forced: Choices | None = None) -> torch.Tensor:
        self.forced, self.own = forced or {}, {}
        hidden = self.body(tokens[None, :-1], use_cache=False).last_hidden_state[0]
        return (hidden @ self.head.T).float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def _margins(merit: torch.Tensor, taken: torch.Tensor, own: torch.Tensor, groups: int) -> torch.Tensor:
    """For each token whose experts differ: how far `taken` fell short, as groups or else as experts."""
    size = merit.shape[1] // groups
    group_merit = merit.unflatten(1, (groups, size)).topk(2).values.sum(-1)
    by_group = group_merit.gather(1, own // size).amin(1) - group_merit.gather(1, taken // size).amin(1)
    by_expert = merit.gather(1, own).amin(1) - merit.gather(1, taken).amin(1)
    differ = (taken.sort().values != own.sort().values).any(dim=1)
    return torch.where(by_group > 0, by_group, by_expert)[differ]


def compare(model: Path, engine: dict[str, Any]) -> dict[str, Any]:
    # These first: older vLLMs register their own config classes with transformers.
    exact, rounded = Reference(model, torch.float32), Reference(model, torch.bfloat16)
    served = run_vllm(model, engine)
    errors, margins, overlaps = defaultdict(list), [], []
    for tokens, logprobs, choices in served:
        truth, noisy = exact.logprobs(tokens), rounded.logprobs(tokens)
        experts = {key: rows for key, rows in choices.items() if key[0] == "experts"}
        errors["vllm"].append(logprobs - truth)
        errors["bf16"].append(noisy - truth)
        errors["bf16_same"].append(noisy - exact.logprobs(tokens, rounded.own))
        errors["vllm_experts"].append(logprobs - exact.logprobs(tokens, experts))
        exact.margins, exact.overlaps = [], []
        errors["vllm_same"].append(logprobs - exact.logprobs(tokens, choices))
        margins += exact.margins
        overlaps += exact.overlaps
    absolute = {name: torch.cat(parts).abs() for name, parts in errors.items()}
    flips = torch.cat(margins)
    return {
        "tokens": len(absolute["vllm"]),
        **{
            name: {"mean": error.mean().item(), "max": error.max().item()} for name, error in absolute.items()
        },
        "routing_flips": len(flips),
        "widest_flip_margin": flips.max().item() if len(flips) else 0.0,
        "position_overlap": {"mean": statistics.fmean(overlaps), "min": min(overlaps)} if overlaps else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder with config.json and model.safetensors")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments for vllm.LLM, as JSON")
    arguments = parser.parse_args()
    if not (arguments.model / "model.safetensors").is_file():
        parser.error(f"{arguments.model} has no weights. Make them: python -m vrepro_backends.miniature")
    with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to standard output
        figures = compare(arguments.model, arguments.engine)
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
