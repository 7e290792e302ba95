"""A matrix as rows of text, for the terminal, Markdown and the site."""

from rich.console import Console

from vrepro.judge.verdict import format_number
from vrepro.report import markdown
from vrepro.report.terminal import print_columns
from vrepro.search.matrix.table import METRICS, Cell, Matrix
from vrepro.text import printable

_HEADINGS = {
    "kv_cache_gib": "KV GiB",
    "accuracy": "accuracy",
    "throughput": "tokens/s",
    "boot_seconds": "boot s",
}


def _letters(matrix: Matrix) -> dict[str, tuple[str, str]]:
    """A letter and a title for each signature."""
    titles = {failures.signature: failures.title for cell in matrix.cells for failures in cell.failures}
    return {
        signature: (chr(65 + at) if at < 26 else f"F{at}", title)
        for at, (signature, title) in enumerate(titles.items())
    }


def _setting(values: dict[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def rows(matrix: Matrix) -> list[list[str]]:
    """The headings, then one for each cell."""
    letters = _letters(matrix)
    metrics = [name for name in METRICS if any(name in cell.metrics for cell in matrix.cells)]

    def row(cell: Cell) -> list[str]:
        causes = [f"{letters[failures.signature][0]} ×{failures.count}" for failures in cell.failures]
        causes += [f"untestable ×{len(cell.untestable)}"] if cell.untestable else []
        interval = "{:.0%}–{:.0%}".format(*cell.interval) if cell.tested else "–"
        figures = [
            format_number(round(cell.metrics[name], 3)) if name in cell.metrics else "–" for name in metrics
        ]
        return [*cell.values.values(), f"{cell.failed}/{cell.tested}", interval, ", ".join(causes), *figures]

    return [
        [*matrix.cells[0].values, "failed", "95% interval", "cause", *map(_HEADINGS.__getitem__, metrics)],
        *map(row, matrix.cells),
    ]


def conclusion(matrix: Matrix) -> str:
    tested = [cell for cell in matrix.cells if cell.tested]
    failing = [cell for cell in tested if cell.failed]
    rest = (
        f" {len(matrix.cells) - len(tested)} could not be tested." if len(tested) < len(matrix.cells) else ""
    )
    if len(failing) in (0, len(tested)):
        return (
            f"{'Every cell fails' if failing else 'No cell fails'}.{rest}"
            if tested
            else "No cell could be tested."
        )
    shared = {
        key: value
        for key, value in failing[0].values.items()
        if all(cell.values[key] == value for cell in failing)
    }
    if shared and failing == [cell for cell in tested if shared.items() <= cell.values.items()]:
        return f"Only {_setting(shared)} fails.{rest}"
    return f"{len(failing)} of {len(tested)} cells fail.{rest}"


def _warnings(matrix: Matrix) -> list[str]:
    return [f"warning: {warning}" for warning in matrix.warnings]


def notes(matrix: Matrix) -> list[str]:
    return [
        *(f"{letter}: {title} [{signature}]" for signature, (letter, title) in _letters(matrix).items()),
        *dict.fromkeys(f"untestable: {why}" for cell in matrix.cells for why in cell.untestable),
        *_warnings(matrix),
        *(f"node {node} was set aside: {why}" for node, why in matrix.marked_nodes.items()),
        *(f"hardware: {hardware}" for hardware in matrix.hardware),
    ]


def print_matrix(output: Console, matrix: Matrix) -> None:
    print_columns(output, rows(matrix))
    output.print(printable(f"\n{conclusion(matrix)}"), style="bold")
    warnings = _warnings(matrix)
    for note in notes(matrix):
        output.print(printable(note), style="yellow" if note in warnings else "")


def matrix_markdown(matrix: Matrix) -> str:
    heading, *body = rows(matrix)
    title = markdown.plain(f"{matrix.scenario} ({matrix.profile}): {conclusion(matrix)}")
    return "\n\n".join(
        [
            f"### {title}",
            markdown.table(heading, body),
            "\n".join(f"- {markdown.plain(note)}" for note in notes(matrix)),
        ]
    )
