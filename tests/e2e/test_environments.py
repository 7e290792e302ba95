"""Real vLLM in the environment that its own sources ask for."""

import shutil

import pytest

from tests.e2e import dry_configs as configs
from tests.support.command import vrepro
from tests.support.repositories import commit
from vrepro.builds import PINNED_RELEASE
from vrepro.builds.cache import Cache
from vrepro.builds.releases import release_tree
from vrepro.builds.sources import release_sources
from vrepro.scenario import dump_yaml

pytestmark = pytest.mark.slow

PROBE = "from vrepro_backends.probe import setting_up\nwith setting_up():\n    import vllm\n"
ONE_TEST = (
    "--- /dev/null\n+++ b/tests/alone/test_it.py\n@@ -0,0 +1,2 @@\n+import vllm\n+def test_it(): pass\n"
)
STEPS = {
    "server": {"requests": {}},
    "probe": {"script": "probe.py"},
    "pytest": {"pytest": "tests/alone/test_it.py"},  # whose conftest.py imports vLLM
}


def importing(module):
    """A mutation: vLLM imports the module before anything else."""
    first = " # SPDX-License-Identifier: Apache-2.0\n"
    return (
        f"--- a/vllm/version.py\n+++ b/vllm/version.py\n@@ -1,1 +1,2 @@\n+import {module}\n{first}{ONE_TEST}"
    )


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("module", "exit_code"), [("vllm.renamed", 1), ("undeclared", 1), ("lmcache", 125)])
def test_whose_fault_a_missing_module_is(step, module, exit_code, run, tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)
    (tmp_path / "mutation.patch").write_text(importing(module))
    scenario = {"name": "imports", "model": "mini/deepseek", "describe": "MI355X", "steps": [STEPS[step]]}
    done = run(scenario, "--patch", tmp_path / "mutation.patch")
    assert done.exit_code == exit_code and module in done.failure["title"], done.failure


def test_a_scenario_adds_a_package_and_pytests_plugins_fit_each_other(run, tmp_path):
    (tmp_path / "mutation.patch").write_text(importing("humanize"))
    step = {"pytest": ["--noconftest", "--forked", "tests/alone/test_it.py"]}
    scenario = {"name": "adds", "describe": "MI355X", "packages": "humanize==4.12.3", "steps": [step]}
    done = run(scenario, "--patch", tmp_path / "mutation.patch")
    assert done.exit_code == 0, done.failure
    assert any("amd_kernels" in line for line in done.result["hardware"]["unchecked"])


@pytest.fixture
def two_releases(tmp_path):
    """A repository of 0.35.0, then the pinned release, which imports a package that 0.35.0 lacks."""
    repo, commits = tmp_path / "vllm", []
    with Cache() as cache:
        for version in ("0.35.0", PINNED_RELEASE):
            for name, source in dict.fromkeys(("requirements", "docker", "csrc"), release_sources).items():
                shutil.rmtree(repo / name, ignore_errors=True)
                shutil.copytree(source(version, cache) / name, repo / name)
            shutil.rmtree(repo / "vllm", ignore_errors=True)
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(release_tree(version, cache) / "vllm", repo / "vllm", ignore=ignore)
            commits.append(commit(repo, {}))
    return repo, commits


@pytest.mark.extended
def test_a_bisect_passes_over_the_commit_that_added_a_dependency(two_releases, ray_address, tmp_path):
    repo, (old, _) = two_releases
    culprit = commit(repo, {"vllm/broken.py": ""})
    script = "import importlib.util, vllm.entrypoints.cli.serve\n"
    script += "assert not importlib.util.find_spec('vllm.broken')"
    (tmp_path / "probe.py").write_text(script)
    scenario = {"name": "imports", "describe": "MI355X", "steps": [STEPS["probe"]]}
    (tmp_path / "imports.yaml").write_text(dump_yaml(scenario))
    where = ("--repo", repo, "--address", ray_address, "--results", tmp_path / "results")
    done = vrepro("bisect", tmp_path / "imports.yaml", "--good", old, "--bad", culprit, *where)
    assert done.returncode == 0 and culprit[:9] in done.stdout.partition("\n")[0], done.stdout + done.stderr


def test_a_gate_runs_both_sides_of_a_new_dependency(two_releases, headline_configs, ray_address, tmp_path):
    repo, (old, new) = two_releases
    builds = ("--against", f"{repo}@{old}", "--build", f"{repo}@{new}")
    dry = ("--profile", "dry", "--hf-config", headline_configs)
    done = vrepro("sweep", "deepseek-gsm8k", *builds, *dry, "--address", ray_address, "--results", tmp_path)
    results = [file.read_text() for file in tmp_path.glob("*/result.json")]
    assert len(results) == 2 and all('"verdict": "pass"' in result for result in results), done.stdout


def dry(run, tmp_path, config, *arguments, **keys):
    scenario = {"name": "dry", "model": configs.write(tmp_path / "model", config), **keys}
    done = run(scenario, "--profile=dry", *arguments)
    assert done.exit_code == 0, done.failure
    return done.result


def test_mxfp4_on_an_mi300x_goes_through_quark(run, tmp_path):
    fp4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "ch_axis": -1}
    scheme = {"weight": fp4 | {"is_dynamic": False}, "input_tensors": fp4 | {"is_dynamic": True}}
    quark = configs.QUARK_WITH_ALGORITHMS | {"algo_config": None, "global_quant_config": scheme}
    config = configs.shallow(configs.LLAMA_8B, 2) | {"quantization_config": quark}
    assert "qdq_mxfp4" in " ".join(dry(run, tmp_path, config, describe="MI300X")["deviations"])


@pytest.mark.extended
def test_an_old_release_gets_the_transformers_that_its_processors_need(run, tmp_path):
    result = dry(run, tmp_path, configs.QWEN3_VL_8B, "--build=0.26.0", flags={"max-model-len": 8192})
    assert result["build"]["transformers"] == "5.13.1" and "text only" not in " ".join(result["deviations"])
