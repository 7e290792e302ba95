"""Makes a whole model, with seeded random weights and a tokenizer, from a `config.json` alone.

`shrink` makes a real model's config small. `definition` asks transformers which tensors that model has,
`weights` fills them, and `checkpoint` stores them in the format that `schemes` reads from the config.
"""
