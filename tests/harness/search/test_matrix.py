import pytest

from tests.support.command import vrepro
from vrepro.errors import InputError
from vrepro.report.matrix import conclusion, matrix_markdown
from vrepro.report.site.pages import write_site
from vrepro.scenario import parse_scenario
from vrepro.search.matrix.cells import cell_values, parse_axes, plan_cells
from vrepro.search.matrix.sampling import run_matrix


@pytest.fixture
def matrix(bench):
    def matrix(behaviour, *vary, repeat=1, one_at_a_time=False):
        bench.behaviour, axes = lambda plan, _: behaviour(plan.scenario), parse_axes(vary)
        cells = cell_values(axes, one_at_a_time=one_at_a_time, repeat=repeat)
        file = parse_scenario("{name: toy, model: m, steps: [{requests: {count: 1}}]}")

        return run_matrix(
            list(axes), plan_cells(file, bench.cluster, axes, cells, {}), bench, repeat=repeat, width=3
        )

    return matrix


def test_values_split_only_at_their_own_commas():
    assert parse_axes(["""k=[1, 2],{"a": "x,y"}, 'p,q',it's"""]) == {
        "k": ["[1, 2]", '{"a": "x,y"}', "'p,q'", "it's"]
    }


def test_crossed_cells_are_counted_by_signature(matrix, bench):
    def old_upstream(scenario):
        return "the <b>bug" if (scenario.backend, scenario.build) == ("upstream", "0.30.0") else None

    table = matrix(
        old_upstream, "backend=bundled,upstream", "build=0.30,0.31.0", "steps.0.requests.count=1,2", repeat=5
    )
    assert [cell.failed for cell in table.cells] == [0, 0, 0, 0, 5, 5, 0, 0]
    assert conclusion(table) == "Only backend=upstream, build=0.30 fails."
    assert "| upstream | 0.30 | 1 | 5/5 | 57%–100% | A ×5 |" in matrix_markdown(table)
    assert "Only backend=upstream" in write_site(bench.store)[0].read_text()


def test_one_at_a_time_and_knobs_without_effect(matrix):
    def ignores(scenario):
        return {
            "ignored": {"env.VLLM_X": "it is unknown"} if "VLLM_X" in scenario.env else {},
            "backends": {"a": "b"},
        }

    vary = ["env.VLLM_X=null,1", "flags.block-size=16_384,16384", "flags.attention-backend=A,B"]
    table = matrix(ignores, *vary, one_at_a_time=True)
    assert len(table.cells) == 4
    assert [warning.split()[0].partition("=")[0] for warning in table.warnings] == [
        option.partition("=")[0] for option in vary
    ]


def test_bad_input_is_refused_before_anything_runs(matrix, bench, tmp_path):
    with pytest.raises(InputError, match=r"--vary flag.x.*did you mean 'flags'"):
        matrix(lambda _: None, "flag.x=1,2")
    done = vrepro("matrix", "glm-boot", *(f"--vary=env.K{number}=0,1" for number in range(40)), cwd=tmp_path)
    assert done.returncode == 2 and "over the limit of 256" in done.stderr
    assert not bench.plans and not (tmp_path / "results").exists()
