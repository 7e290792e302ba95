"""Scenarios: their schema, and reading them from YAML."""

from vrepro.scenario.load import ScenarioFile, load_scenario, parse_scenario
from vrepro.scenario.schema import Scenario
from vrepro.syntax.yaml_text import dump_yaml

__all__ = ["Scenario", "ScenarioFile", "dump_yaml", "load_scenario", "parse_scenario"]
