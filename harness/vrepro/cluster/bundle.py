"""The archive that takes a run to its node: our code, the order and the files that it names."""

import io
import zipfile
from importlib import metadata
from pathlib import Path

from vrepro.errors import InputError
from vrepro.node.job.spec import JOB_SPEC_FILE, ORDER_FILE, JobSpec
from vrepro.paths import BACKENDS_PACKAGE, HARNESS_PACKAGE, files_under
from vrepro.scenario import Scenario
from vrepro.scenario.files import gather_inputs, miniature_folder

MAX_MEGABYTES = 90  # Ray's dashboard takes 100
BOOTSTRAP = "bootstrap.py"


def _node_requirements() -> str:
    needed = (line for line in metadata.requires("vrepro") or [] if "extra ==" not in line)
    return "".join(f"{line}\n" for line in needed if not line.startswith("ray["))


def _zipped(files: dict[str, bytes]) -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as bundle:
        for name, content in files.items():
            bundle.writestr(zipfile.ZipInfo(name), content)  # no dates, so equal files give equal bytes
    return archive.getvalue()


def _code(scenario: Scenario) -> bytes:
    files: dict[str, Path] = {}
    for package in (HARNESS_PACKAGE, BACKENDS_PACKAGE):
        names = {file.relative_to(package.parent).as_posix(): file for file in files_under(package)}
        files |= {name: file for name, file in names.items() if not name.startswith("vrepro/shipped/")}
    if miniature := miniature_folder(scenario.model):
        inside = f"vrepro/shipped/{scenario.model}"
        files |= {f"{inside}/{file.relative_to(miniature)}": file for file in files_under(miniature)}
    return _zipped({name: file.read_bytes() for name, file in files.items()})


def pack(scenario: Scenario, job_spec: JobSpec | None = None, *, shares_disk: bool) -> bytes:
    inputs: dict[str, Path] = {}
    if not shares_disk:
        scenario, inputs = gather_inputs(scenario)
    if sum(file.stat().st_size for file in inputs.values()) > MAX_MEGABYTES * 1_000_000:
        raise InputError(f"the scenario's scripts, patches and data are over the limit of {MAX_MEGABYTES} MB")
    ours = {
        BOOTSTRAP: (HARNESS_PACKAGE / "node" / "job" / BOOTSTRAP).read_bytes(),
        ORDER_FILE: scenario.model_dump_json(exclude_defaults=True).encode(),
        JOB_SPEC_FILE: (job_spec or JobSpec()).model_dump_json().encode(),
        "code.zip": _code(scenario),
        "requirements.txt": _node_requirements().encode(),
    }
    return _zipped(ours | {name: file.read_bytes() for name, file in inputs.items()})
