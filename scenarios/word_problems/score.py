"""Score a model on the held-out word problems with transformers, in bf16: `python score.py MODEL`."""

import argparse
import random
import re
from pathlib import Path

import torch
from generate import TEST_SIZE, Problem, as_example, as_prompt, fewshot_problems, held_out_problems
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

ANSWER_TOKENS = 48


def complete(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: list[str]) -> list[str]:
    size = 660 if model.device.type == "cuda" else 16
    replies = []
    for start in range(0, len(prompts), size):
        batch = tokenizer(prompts[start : start + size], padding=True, return_tensors="pt").to(model.device)
        tokens = model.generate(
            batch.input_ids,
            attention_mask=batch.attention_mask,
            max_new_tokens=ANSWER_TOKENS,
            do_sample=False,
            pad_token_id=tokenizer.pad_token_id,
        )
        replies += tokenizer.batch_decode(tokens[:, batch.input_ids.shape[1] :])
    return [reply.partition("Question:")[0] for reply in replies]


def accuracies(replies: list[str], asked: list[Problem]) -> tuple[float, float]:
    """By the number after `####`, and by the last number: what lm-eval's two filters take."""
    strict = flexible = 0
    for reply, problem in zip(replies, asked, strict=True):
        expected = [str(problem.arithmetic.result)]
        strict += re.findall(r"#### (\d+)", reply)[:1] == expected
        flexible += re.findall(r"\d+", reply)[-1:] == expected
    return strict / len(asked), flexible / len(asked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--limit", type=int, default=TEST_SIZE, help="questions to ask")
    options = parser.parse_args()
    if not (options.model / "config.json").is_file():
        parser.error(f"{options.model} has no config.json. Name a folder that train.py wrote.")
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    asked, examples = held_out_problems()[: options.limit], fewshot_problems()
    for shots, left_out in [(5, None), (0, None), (5, "shared_experts"), (5, "experts")]:
        model = AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.bfloat16, experts_implementation="eager"
        ).to("cuda" if torch.cuda.is_available() else "cpu")
        for name, module in model.named_modules():
            if name.endswith(f".mlp.{left_out}"):
                module.register_forward_hook(lambda _module, _inputs, output: torch.zeros_like(output))
        rng = random.Random(0)
        prompts = ["".join(map(as_example, rng.sample(examples, shots))) + as_prompt(p) for p in asked]
        strict, flexible = accuracies(complete(model, tokenizer, prompts), asked)
        print(f"{shots}-shot, left out: {left_out}: strict {strict:.4f}, flexible {flexible:.4f}", flush=True)


if __name__ == "__main__":
    main()
