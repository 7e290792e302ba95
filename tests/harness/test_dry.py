"""What the harness makes of a dry run, before it starts and after it ends."""

import json
from pathlib import Path

import pytest

from tests.support.command import vrepro
from vrepro.cluster.cluster import Cluster
from vrepro.errors import InputError, UntestableError
from vrepro.node.health import host_memory
from vrepro.records import Result
from vrepro.runs import plan_run
from vrepro.scenario import load_scenario, parse_scenario
from vrepro.search.sweep.cells import SweepSelection, plan_cells
from vrepro.store.migrations import with_result_fields
from vrepro_backends.emulation.config import Config


def dry_plan(name, *settings):
    return plan_run(load_scenario(name), Cluster(), profile="dry", settings=list(settings))


def test_the_reporters_model_and_flags_are_kept():
    full, dry = load_scenario("glm-prefill-16k").resolve(), dry_plan("glm-prefill-16k").scenario
    assert (dry.model, dry.flags, dry.env) == (full.model, full.flags, full.env)
    assert (dry.needs.gpus, dry.describe, dry.backend) == (0, "MI350X", "upstream")


def test_what_needs_values_is_not_judged_and_is_named():
    plan = dry_plan("deepseek-gsm8k")
    assert plan.scenario.expect.accuracy is None
    assert {step.kind for step in plan.scenario.steps} == {"requests"}
    assert any("needs values" in note for note in plan.deviations)
    assert dry_plan("indexer-kv-size").scenario.expect.kv_cache_gib.min == 195


def test_a_rank_must_exist():
    assert dry_plan("glm-boot", "dry.rank=7").scenario.dry.rank == 7
    with pytest.raises(InputError, match="ranks 0 to 7"):
        dry_plan("glm-boot", "dry.rank=8")


@pytest.mark.parametrize(
    ("text", "said"), [(None, "no config.json"), ("{", "no valid JSON"), ("[]", "names no")]
)
def test_a_bad_config_is_refused_with_the_fix(tmp_path, text, said):
    if text:
        (tmp_path / "config.json").write_text(text)
    done = vrepro("run", "glm-boot", "--profile", "dry", "--hf-config", tmp_path, cwd=tmp_path)
    assert done.returncode == 2 and said in done.stderr and "--hf-config" in done.stderr


def test_a_sweep_takes_the_recipes_only_when_asked():
    def names(**selection):
        cells, _ = plan_cells(SweepSelection(options={"profile": "dry"}, **selection), Cluster())
        return {cell.plan.scenario.name for cell in cells}

    recipes = names(tags=["models"])
    assert len(recipes) >= 10 and not recipes & names()
    assert names(scenarios=["deepseek-r1"]) == {"deepseek-r1"} < recipes


def test_a_run_stops_before_the_host_runs_out_of_memory(monkeypatch):
    assert host_memory.free_bytes() > 0
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 100 << 20)
    with pytest.raises(UntestableError, match="100 MiB"):
        host_memory.require_free_memory()


def test_the_described_gpu_is_the_first_that_the_scenario_needs():
    keys = {"name": "a", "model": "m", "needs": {"gpus": 8, "accelerator": ["MI325X", "MI300X"]}}
    scenario = parse_scenario(json.dumps(keys | {"steps": [{"idle": "1s"}]})).resolve("dry-compile")
    assert (scenario.describe, scenario.dry.compile) == ("MI325X", True)


def test_an_older_dry_result_gets_its_emulation_from_its_variables():
    stored = json.loads(next((Path(__file__).parent / "old_store/store").glob("*/result.json")).read_bytes())
    stored["hardware"] |= {"gpu": "described", "described": "MI300X"}
    stored["env"] |= {"VREPRO_DRY": '{"rank": 3, "compile": true}', "VREPRO_OP_SOURCES": "/sources"}
    result = with_result_fields(Result.model_validate(stored))
    assert result.is_dry
    assert result.emulation == Config("MI300X", "dry", compile=True, rank=3, op_sources="/sources")
    assert Result.model_validate_json(result.model_dump_json()).emulation == result.emulation
