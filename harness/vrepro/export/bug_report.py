"""A run as a Markdown bug report, ready to paste."""

from vrepro.export.script import bash_script, exports, serve_line
from vrepro.export.servers import Servers
from vrepro.export.setup import uses_our_backends
from vrepro.records import Result
from vrepro.report import figures, markdown
from vrepro.scenario import Scenario, dump_yaml
from vrepro.scenario.files import gather_inputs
from vrepro.scenario.parts import has_parts

_LONGEST_SCRIPT = 40_000  # GitHub takes 65,536 characters in all


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _facts(result: Result) -> list[list[str]]:
    facts = {
        "vLLM": str(result.build),
        "hardware": str(result.hardware),
        **figures.versions(result.build),
        "backend": "vrepro's own, in place of vLLM's" if result.backend == "bundled" else None,
        **{f"chosen for {role}": name for role, name in result.backends.items()},
        **figures.measured(result),
    }
    return [[name, value] for name, value in facts.items() if value]


def bug_report(result: Result, scenario: Scenario) -> str:
    failure = result.failure
    parts = [f"## {markdown.plain(failure.title if failure else f'{result.scenario} passes')}"]
    parts.append(markdown.plain(scenario.about))
    if failure:
        parts.append(markdown.plain(f"Verdict: {result.verdict}. {figures.cause(result)}."))
        parts.append(markdown.code_block(failure.excerpt, "text") if failure.excerpt else "")
    parts += ["### Environment", markdown.table(["", ""], _facts(result))]
    parts += [markdown.plain(" ".join(result.hardware.unchecked)), "### To reproduce"]
    if has_parts(scenario):
        commands = [*exports(scenario), *Servers(result, scenario).commands()]
        parts.append(markdown.code_block("\n".join(commands), "sh"))
    elif scenario.needs_server:
        parts.append(markdown.code_block("\n".join([*exports(scenario), serve_line(scenario)]), "sh"))
    document = gather_inputs(scenario)[0].to_document()
    parts.append(_folded("The steps, as a vrepro scenario", markdown.code_block(dump_yaml(document), "yaml")))
    if not uses_our_backends(result) and len(script := bash_script(result, scenario)) < _LONGEST_SCRIPT:
        parts.append(_folded("A script that sends the same traffic", markdown.code_block(script, "text")))
    return "\n\n".join(filter(None, parts)) + "\n"
