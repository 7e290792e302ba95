import vllm

assert not hasattr(vllm, "BROKEN"), "the build is broken"
