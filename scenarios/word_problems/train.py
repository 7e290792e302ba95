"""Train the miniature DeepSeek-V3 on generated word problems: `python train.py DEST`.

Needs torch 2.9+ and transformers 5. Takes minutes on a GPU and hours on a CPU.
"""

import argparse
import time
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from checkpoint import CONFIG, build_tokenizer, save
from generate import as_example, fewshot_problems, problems
from tokenizers import Tokenizer
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

WINDOW = 448  # tokens: five examples, a question and its answer fit
QUESTION_WEIGHT = 0.05  # questions are random, so their loss is mostly noise
BIAS_STEP = 1e-3


class TrainingExperts(torch.nn.Module):
    """Stands in for a layer's routed experts while training, with the same weights.

    Some tokens lose their routed experts at random, so the model learns to lean on the shared one.
    Every expert runs on every token: at this size that is faster than sorting tokens.
    """

    def __init__(self, moe: torch.nn.Module, drop: float) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = moe.experts.gate_up_proj, moe.experts.down_proj
        self.drop = drop
        self.load = torch.zeros(())

    def forward(self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        mix = weights.new_zeros(len(hidden), len(self.down_proj)).scatter(1, ids, weights)
        self.load = (mix > 0).sum(0).float()
        mix = mix * (torch.rand_like(mix[:, :1], dtype=torch.float32) >= self.drop)
        gate, up = torch.einsum("th,eih->tei", hidden, self.gate_up_proj).chunk(2, dim=-1)
        return torch.einsum("tei,ehi->th", F.silu(gate) * up * mix[..., None].to(up.dtype), self.down_proj)


class Corpus:
    """Training problems end to end; a window starts at a question, as a prompt does."""

    def __init__(self, tokenizer: Tokenizer, size: int, seed: int, device: str) -> None:
        texts = [as_example(problem) for problem in islice(problems(seed, held_out=False), size)]
        encoded = tokenizer.encode_batch_fast(texts)
        self.tokens = torch.tensor([token for text in encoded for token in text.ids], device=device)
        asks = self.tokens == tokenizer.token_to_id("Question:")
        answers = self.tokens == tokenizer.token_to_id("Answer:")
        self.weights = torch.where(asks.cumsum(0) == answers.cumsum(0), 1.0, QUESTION_WEIGHT)
        self.starts = asks[: -WINDOW - 1].nonzero()

    def batch(self, size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Inputs, targets and each target's weight in the loss."""
        device = self.tokens.device
        starts = self.starts[torch.randint(len(self.starts), (size,), device=device)]
        at = starts + torch.arange(WINDOW, device=device)
        return self.tokens[at], self.tokens[at + 1], self.weights[at]


def build_optimizers(model: torch.nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    matrices, others = [], []
    for name, parameter in model.named_parameters():
        (matrices if parameter.ndim == 2 and "proj" in name else others).append(parameter)
    return [
        torch.optim.Muon(matrices, lr=rate, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=rate, weight_decay=0.1, betas=(0.9, 0.98)),
    ]


def train(options: argparse.Namespace) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(options.seed)
    tokenizer = build_tokenizer(map(as_example, fewshot_problems()))
    corpus = Corpus(tokenizer, options.problems, options.seed, device)
    model = DeepseekV3ForCausalLM(DeepseekV3Config(**CONFIG)).to(device)
    moes = [layer.mlp for layer in model.model.layers[CONFIG["first_k_dense_replace"] :]]
    for moe in moes:
        moe.experts = TrainingExperts(moe, options.drop)
    optimizers = build_optimizers(model, options.rate)

    def warm_hold_decay(step: int) -> float:
        return min((step + 1) / 100, 1.0, 2 * (1 - step / options.steps))

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, warm_hold_decay) for optimizer in optimizers]
    began = time.monotonic()
    for step in range(options.steps):
        inputs, targets, weights = corpus.batch(options.batch)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model(inputs, use_cache=False).logits.float()
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        (losses @ weights.flatten() / weights.sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        for moe in moes:  # noaux_tc: the bias, not a loss, balances the experts
            imbalance = (moe.experts.load.mean() - moe.experts.load).sign()
            moe.gate.e_score_correction_bias += BIAS_STEP * warm_hold_decay(step) * imbalance
        if step % 200 == 0 or step == options.steps - 1:
            loss = losses[weights.flatten() == 1].mean().item()
            print(f"step {step}: answer loss {loss:.5f}, {time.monotonic() - began:.0f} s", flush=True)
    save(model, tokenizer, options.dest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dest", type=Path, help="folder for the model")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch", type=int, default=32, help="windows in a step")
    parser.add_argument("--problems", type=int, default=150_000, help="size of the corpus")
    parser.add_argument("--rate", type=float, default=3e-3, help="peak learning rate")
    parser.add_argument("--drop", type=float, default=0.2, help="share of tokens without routed experts")
    train(parser.parse_args())


if __name__ == "__main__":
    main()
