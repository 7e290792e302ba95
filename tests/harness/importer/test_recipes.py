"""A build's recipes as scenarios."""

import pytest

from tests.support.command import vrepro
from tests.support.small_build import RECIPE, small_build
from vrepro.builds.spec import PINNED_RELEASE
from vrepro.cluster.cluster import Cluster
from vrepro.errors import InputError
from vrepro.importer import import_paste
from vrepro.importer.recipe_scenarios import amd_recipes, find_scenario, recipes_of
from vrepro.search.sweep.cells import SweepSelection, plan_cells


@pytest.fixture
def build(tmp_path):
    return str(small_build(tmp_path))


@pytest.fixture
def resolve(build):
    return lambda name, *profile: find_scenario(f"recipe:{name}", build).resolve(*profile)


def test_the_layers_for_amd_make_the_server(resolve):
    scenario = resolve("acme/Big-9")
    assert (scenario.model, scenario.needs.gpus, scenario.needs.accelerator) == ("acme/Big-9", 8, ["MI355X"])
    assert scenario.env == {"VLLM_ROCM_USE_AITER": "1", "HSA_NO_SCRATCH_RECLAIM": "1"}
    assert scenario.flags == {
        "trust-remote-code": True,
        "tensor-parallel-size": "8",
        "block-size": "64",
        "moe-backend": "aiter",
        "reasoning-parser": "big",
    }


@pytest.mark.parametrize(
    ("name", "model", "flags"),
    [
        ("acme/Big-9@mi300x", "acme/Big-9-FP8", {"tensor-parallel-size": "4", "block-size": "1"}),
        ("acme/Big-9-FP8", "acme/Big-9-FP8", {"tensor-parallel-size": "8", "block-size": "64"}),
        ("acme/Big-9+no-reasoning", "acme/Big-9", {"reasoning-parser": None}),
        ("acme/Big-9+spec_decoding", "acme/Big-9", {"speculative-config": {"method": "mtp"}}),
        ("acme/Big-9+fp8+ngram", "acme/Big-9-FP8", {"speculative-config": {"method": "ngram"}}),
        (
            "acme/Big-9+single_node_dep",
            "acme/Big-9",
            {"data-parallel-size": "8", "enable-expert-parallel": True, "moe-backend": None},
        ),
    ],
)
def test_the_gpu_and_the_choices_change_it(resolve, name, model, flags):
    scenario = resolve(name)
    assert (scenario.model, {flag: scenario.flags.get(flag) for flag in flags}) == (model, flags)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("acme/Big-8", "did you mean 'acme/Big-9'"),
        ("acme/Big-9@H100", "no GPU 'H100'"),
        ("acme/Big-9@MI325X", "no set-up for MI325X"),
        ("acme/Big-9+ngram", "offers no 'ngram'"),
    ],
)
def test_what_a_recipe_lacks_is_refused(resolve, name, said):
    with pytest.raises(InputError, match=said):
        resolve(name)


def test_remote_code_runs_only_where_the_user_chose_the_model_and_real_gpus(resolve, build):
    [tagged] = amd_recipes(build).values()
    for scenario in (resolve("acme/Big-9", "dry"), resolve("acme/Big-9", "dry-compile"), tagged.resolve()):
        assert "trust-remote-code" not in scenario.flags


def test_the_miniature_is_checked_against_a_reference(resolve):
    mini = resolve("acme/Big-9@MI300X", "mini")
    assert (mini.hf_config, mini.describe) == ("acme/Big-9-FP8", "MI300X")
    assert mini.steps[0].logprobs.reference == "auto"


def test_the_tag_is_the_recipes_that_name_an_amd_gpu(build):
    selection = SweepSelection(tags=["recipes"], builds=[build], options={"profile": "dry"})
    assert [cell.plan.scenario.name for cell in plan_cells(selection, Cluster())[0]] == ["big-9-mi355x"]


def test_import_reads_a_recipes_file(build):
    done = vrepro("import", "-", stdin=RECIPE)
    assert "model: acme/Big-9\n" in done.stdout
    assert done.stdout == vrepro("import", "recipe:acme/Big-9", "--build", build).stdout
    with pytest.raises(InputError, match=r"model\.base_args"):
        import_paste(b"model:\n  model_id: a/b\n  base_args: 3\n")


def test_a_build_without_recipes_says_so(tmp_path):
    with pytest.raises(InputError, match="has no recipes"):
        find_scenario("recipe:acme/Big-9", str(tmp_path))


@pytest.mark.slow
def test_each_amd_recipe_of_the_pinned_release_is_valid_on_each_gpu():
    files, recipes = amd_recipes(PINNED_RELEASE), recipes_of(PINNED_RELEASE)
    assert len({file.resolve().name for file in files.values()}) == len(files) > 100
    for recipe in filter(lambda recipe: recipe.is_for_amd, map(recipes.read, recipes.paths)):
        for gpu in recipe.gpus:
            for choice in recipe.server(gpu).choices:
                assert recipe.server(gpu, [choice]).flags
