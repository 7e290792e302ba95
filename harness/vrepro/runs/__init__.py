"""One run, from a scenario to a stored result. Every command that runs things goes through here."""

from vrepro.runs.job import Progress
from vrepro.runs.plan import Plan, plan_run
from vrepro.runs.runner import Runner

__all__ = ["Plan", "Progress", "Runner", "plan_run"]
