"""Makes a whole model, with seeded random weights and a tokenizer, from a `config.json` alone."""
