"""From a `config.json` to a folder that `vllm serve` takes, with stand-ins for the files that are missing."""
