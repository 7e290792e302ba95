"""How values are written: YAML text, `vllm serve` flags, the values of scenario keys, and bash."""
