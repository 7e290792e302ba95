from importlib.metadata import version

assert int(version("vllm").split(".")[1]) < 33, "the last block is lost"
