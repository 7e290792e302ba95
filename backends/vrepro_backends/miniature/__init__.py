"""Makes a whole model, with seeded random weights and a tokenizer, from a `config.json` alone.

`shrink` makes a real model's config small. `definition` asks transformers which tensors that model has,
`weights` fills them, and `checkpoint` stores them in the format that `schemes` reads from the config.
What transformers does not define, `derive` adds from vLLM's own modules, under the `names` that they load.
"""
