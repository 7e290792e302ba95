"""`triage`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Unpack

from pydantic import PositiveInt

from vrepro.api.common import checked, open_runner, say, seconds_of
from vrepro.builds.cache import Cache
from vrepro.builds.spec import is_url
from vrepro.errors import InputError
from vrepro.importer import MAX_BYTES, Choices
from vrepro.options import Options
from vrepro.report.site.pages import write_site
from vrepro.report.triage import TriageProgress, reading_markdown, reported_in_words, triage_markdown
from vrepro.scenario.configs import holds_several
from vrepro.scenario.dry import DRY_PROFILES
from vrepro.scenario.load import FULL
from vrepro.search.triage.builds import Builds
from vrepro.search.triage.github import fetch_issue, is_web_address, saved_issue
from vrepro.search.triage.reading import corrects_the_report, read_report
from vrepro.search.triage.result import Triage, Until
from vrepro.search.triage.stages import TriagePolicy, run_triage
from vrepro.search.triage.understanding import only_read
from vrepro.text import suggestion

_PROFILES = (*DRY_PROFILES, "mini", FULL)


def _source(report: str | Path | bytes) -> tuple[str | None, bytes]:
    if isinstance(report, bytes):
        return saved_issue(report)
    if isinstance(report, str) and is_web_address(report):
        return fetch_issue(report)
    try:
        with Path(report).open("rb") as file:
            return saved_issue(file.read(MAX_BYTES + 1))
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise InputError(
            f"{str(report)[:200]}: cannot read it: {why}; give a file or an issue's URL"
        ) from error


def _model_of(hf_config: str) -> str:
    """A config's folder is often named ORG--NAME."""
    if not (path := Path(hf_config)).exists():
        return hf_config
    return (path.parent if path.is_file() else path).resolve().name.replace("--", "/", 1)


def _checked_repo(repo: str | Path | None) -> str | None:
    if not repo or is_url(str(repo)):
        return str(repo) if repo else None
    if not (path := Path(repo).expanduser()).is_dir():
        raise InputError(f"--repo: there is no repository '{repo}'; give its path or URL")
    return str(path.resolve())


@checked
def triage(
    report: str | Path | bytes,
    *,
    repo: str | Path | None = None,
    variables: Mapping[str, str] | None = None,
    pick: PositiveInt | None = None,
    trust: bool = False,
    until: Until = "shrink",
    max_time: str | float | None = "30m",
    fresh: bool = False,
    progress: bool = False,
    **options: Unpack[Options],
) -> Triage:
    """Reproduces a bug report, finds its fix and its culprit, and shrinks it.

    `report` is a file, a GitHub issue's URL, or the report's bytes.
    """
    if (profile := options.get("profile")) and profile not in _PROFILES:
        raise InputError(f"--profile: triage has no profile '{profile}'; {suggestion(profile, _PROFILES)}")
    last_stage = "reproduce" if until == "read" else until
    policy = TriagePolicy(_checked_repo(repo), last_stage, seconds_of(max_time), fresh)
    hf_config = str(options["hf_config"]) if options.get("hf_config") else None
    link, data = _source(report)
    settings = options.get("settings", ())
    corrections = list(filter(corrects_the_report, settings))
    options["settings"] = [one for one in settings if one not in corrections]
    models = [one.removeprefix("model=") for one in corrections if one.startswith("model=")]
    choices = Choices(
        dict(variables or {}),
        pick,
        file_name="" if link or isinstance(report, bytes) else Path(report).name,
        guesses=True,
        model=models[-1] if models else None,
        last_resort=_model_of(hf_config) if hf_config and not holds_several(hf_config) else None,
    )
    with Cache(lambda text: say(progress, text)) as cache:
        builds = Builds(cache, policy.repo, options.get("build"))
        reading = read_report(
            data, choices, builds, link=link, trust=trust, corrections=corrections, hf_config=hf_config
        )
        if until == "read":
            answer = only_read(reading, options)
            return answer.model_copy(update={"markdown": reading_markdown(answer)})
        say(progress, f"report: {reported_in_words(reading.reported)}")
        for note in reading.notes:
            say(progress, f"note: {note}")
        with (
            open_runner(options, confirms_on_other_nodes=True) as runner,
            TriageProgress(quiet=not progress) as watcher,
        ):
            answer = run_triage(
                reading, policy, options, runner, cache, comment=triage_markdown, watcher=watcher
            )
    try:
        say(progress, f"pages: {write_site(runner.store)[0]}")
    except InputError as error:  # The answer stands all the same.
        say(True, f"vrepro: {error}")
    return answer
