"""The pinned release's own recipes, on real vLLM."""

import json

import pytest

from tests.e2e.dry_configs import LLAMA_8B, shallow

pytestmark = pytest.mark.slow


@pytest.fixture
def dry(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(shallow(LLAMA_8B, 1)))
    return lambda *arguments: run(*arguments, "--profile", "dry", "--hf-config", tmp_path / "config.json")


def test_a_recipe_runs_dry_with_its_variables_for_amd(dry):
    result = dry("recipe:meta-llama/Llama-3.3-70B-Instruct@MI300X").result
    assert (result["verdict"], result["hardware"]["described"]) == ("pass", "MI300X"), result["failure"]
    assert result["env"]["VLLM_ROCM_USE_AITER"] == "1"


@pytest.mark.extended
def test_a_recipe_that_takes_no_completions_is_sent_prompts_to_pool(dry):
    result = dry("recipe:jinaai/jina-reranker-m0", "--set", "flags.runner=pooling").result
    assert (result["verdict"], result["steps"][0]["name"]) == ("pass", "pooling"), result["failure"]
