from pathlib import Path

import pytest

from vrepro.builds import Build
from vrepro.errors import InputError
from vrepro.node.job.conditions import meets
from vrepro.scenario import dump_yaml, parse_scenario
from vrepro.scenario.secrets import split_secrets

SCENARIO = """\
name: renamed
model: m
flags: {new-name: 1, kept: true}
by_version:
  - {when: "<0.20", flags: {--old_name: 1}, without: [new_name], env: {HF_TOKEN: hf_abcdefgh}}
"""


@pytest.mark.parametrize(
    ("version", "expected"),
    [("0.19.1+rocm700", True), ("0.19.2.dev5+gabcdef1", True), ("0.20.0.dev1", False), ("0.0.0.dev0", None)],
)
def test_versions(version, expected):
    assert meets(Build("", "", Path(), Path(), version=version), "<0.20") is expected


def test_a_release_cannot_tell_a_commit():
    assert meets(Build("", "", Path(), Path(), version="0.19.0"), "since abcdef1") is None


def test_a_rule_renames_a_flag_where_it_holds():
    scenario = parse_scenario(SCENARIO).resolve()
    assert scenario.with_rules(["<0.20"]).flags == {"kept": True, "old-name": 1}
    assert scenario.with_rules([]).flags == scenario.flags
    stored = dump_yaml(split_secrets(scenario)[0].to_document())
    assert "hf_abcdefgh" not in stored and parse_scenario(stored).resolve().by_version[0].when == "<0.20"


def test_a_bad_condition_is_refused_with_its_line():
    with pytest.raises(InputError, match=r"scenario:5: .*write 'when' as"):
        parse_scenario(SCENARIO.replace('"<0.20"', "old"))
