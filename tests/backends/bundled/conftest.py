"""Real vLLM layers, built in this process with the plugin loaded and no engine around them."""

import contextlib
import json
import os

import pytest
import torch

from tests.backends.paths import MINIATURES


@pytest.fixture(scope="session")
def plugin():
    if os.environ.get("VREPRO_BACKEND") != "bundled" or "VREPRO_EMULATION" not in os.environ:
        pytest.skip("needs a build's Python with the bundled backend and a described GPU")
    from vllm.plugins import load_general_plugins

    load_general_plugins()


@pytest.fixture
def ops_recorded(tmp_path, monkeypatch):
    """Gives the set of (op, implementation) recorded so far in this test."""
    from vrepro_backends import events

    path = tmp_path / "events"
    path.touch()
    monkeypatch.setenv("VREPRO_EVENTS", str(path))
    events.op_ran.cache_clear()

    def read():
        lines = map(json.loads, path.read_text().splitlines())
        return {(line["op"], line["implementation"]) for line in lines if line["event"] == "op"}

    return read


@pytest.fixture
def configure(plugin, tmp_path):
    """Gives vLLM's config for a miniature, and makes it the current one on a single rank."""
    from vllm import distributed
    from vllm._aiter_ops import rocm_aiter_ops
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.attention import selector
    from vllm.v1.worker import workspace

    with contextlib.ExitStack() as stack:
        stack.callback(rocm_aiter_ops.refresh_env_variables)
        environment = stack.enter_context(pytest.MonkeyPatch.context())

        def make(model, env=None, **arguments):
            for name, value in {"VLLM_ROCM_USE_AITER": "1", **(env or {})}.items():
                environment.setenv(name, value)
            rocm_aiter_ops.refresh_env_variables()
            selector._cached_get_attn_backend.cache_clear()
            arguments = {"max_model_len": 1024, "skip_tokenizer_init": True, **arguments}
            config = EngineArgs(model=str(MINIATURES / model), **arguments).create_engine_config()
            stack.enter_context(set_current_vllm_config(config))
            distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/ranks", 0, "gloo")
            stack.callback(distributed.destroy_distributed_environment)
            distributed.initialize_model_parallel()
            stack.callback(distributed.destroy_model_parallel)
            workspace.init_workspace_manager(torch.device("cpu"))
            stack.callback(workspace.reset_workspace_manager)
            return config

        yield make


@pytest.fixture
def build(configure):
    """Gives a miniature's model as vLLM builds it, without weights."""
    from vllm.config import CompilationMode
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    import vrepro_backends.emulation.modes.cpu.worker  # noqa: F401  (what a worker needs to do without a GPU)

    def make(model, **arguments):
        config = configure(model, **arguments)
        config.compilation_config.mode = CompilationMode.NONE  # after it has decided the custom ops
        with set_default_torch_dtype(config.model_config.dtype):
            return initialize_model(config)

    return make
