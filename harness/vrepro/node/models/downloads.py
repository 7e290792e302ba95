"""The job that fetches a run's models and data sets to its node, while it holds no GPU."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial

from vrepro.errors import UntestableError
from vrepro.node.job.channel import Channel
from vrepro.node.job.spec import blank_evidence
from vrepro.node.models.hub import DownloadError, HubModel, hub_models, missing_files, patiently
from vrepro.node.server.launch import inherited_env
from vrepro.records import Evidence, Failure, Phase
from vrepro.scenario import Scenario

_FILES_AT_ONCE = 8


def downloads_of(scenario: Scenario) -> str | None:
    """Equal for runs that need the same files. None if there are none, or no GPU would wait for them."""
    names = [
        *map(repr, hub_models(scenario)),
        *filter(None, (step.action.data_set for step in scenario.steps)),
    ]
    places = sorted((name, value) for name, value in scenario.env.items() if name.startswith("HF_"))
    return json.dumps([names, places]) if names and scenario.needs.gpus else None


def _download_model(model: HubModel, env: Mapping[str, str], channel: Channel) -> None:
    from huggingface_hub import errors, hf_hub_download, utils

    utils.disable_progress_bars()
    channel.phase(Phase.DOWNLOAD, model.name)
    missing, done = missing_files(model, env), 0
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        names = {
            pool.submit(patiently, partial(hf_hub_download, filename=name, **model.hub_options(env))): name
            for name in missing
        }
        for future in as_completed(names):
            try:
                future.result()
            except (errors.HTTPError, OSError, ValueError, RuntimeError) as error:
                pool.shutdown(cancel_futures=True)
                says = f"cannot download {names[future]} of {model.name} ({error})"
                raise DownloadError(says, "run again, which keeps the files so far") from None
            done += missing[names[future]]
            channel.phase(
                Phase.DOWNLOAD, f"{model.name}: {done / 1e9:.1f} of {sum(missing.values()) / 1e9:.1f} GB"
            )


def download(scenario: Scenario, channel: Channel) -> Evidence:
    evidence, host_env = blank_evidence(scenario), inherited_env()
    try:
        for step in scenario.steps:  # They are small, so a wrong name shows before hours of weights.
            if step.action.data_set:
                channel.phase(Phase.DOWNLOAD, f"the data of {step.action.data_set}")
                step.action.download(host_env, host_env | scenario.env)
        for model in hub_models(scenario):
            _download_model(model, host_env | scenario.env, channel)
    except UntestableError as error:
        evidence.failure = Failure.untestable(error, Phase.DOWNLOAD)
    return evidence
