import importlib
import json
import sys
import uuid

import pytest

from vrepro_backends.emulation.patches.manifest import MANIFEST, load
from vrepro_backends.events import UntestableError
from vrepro_backends.patching import Patch


def install(module, name, **options):
    Patch(module, name, lambda original: lambda: False, "a test needs it.", **options).install()


@pytest.fixture
def module_name(tmp_path, monkeypatch):
    name = f"target_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text("def supported(): return True\n")
    monkeypatch.syspath_prepend(tmp_path)
    return name


def test_a_patch_waits_for_its_module(module_name):
    install(module_name, "supported")
    assert module_name not in sys.modules
    assert importlib.import_module(module_name).supported() is False


def test_a_late_patch_reaches_names_that_vllm_has_imported(module_name, monkeypatch):
    importer = type(sys)("vllm.importer")
    importer.supported = importlib.import_module(module_name).supported
    monkeypatch.setitem(sys.modules, "vllm.importer", importer)
    install(module_name, "supported")
    assert importer.supported() is False


def test_a_patch_that_no_longer_applies_is_untestable_and_names_itself(module_name, tmp_path, monkeypatch):
    monkeypatch.setenv("VREPRO_EVENTS", str(tmp_path / "events"))
    install(module_name, "Gone.method")
    with pytest.raises(UntestableError):
        importlib.import_module(module_name)
    event = json.loads((tmp_path / "events").read_text().splitlines()[-1])
    assert event["event"] == "untestable"
    assert f"{module_name}.Gone.method" in event["reason"]


def test_a_patch_for_other_versions_is_recorded_as_missed(module_name, tmp_path, monkeypatch):
    monkeypatch.setenv("VREPRO_EVENTS", str(tmp_path / "events"))
    install(module_name, "gone", versions="vllm>=9")
    install("vllm.no_such_module", "gone")
    assert not hasattr(importlib.import_module(module_name), "gone")
    events = [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]
    assert [(event["event"], event["name"]) for event in events] == [
        ("patch_missed", "vllm.no_such_module.gone"),
        ("patch_missed", f"{module_name}.gone"),
    ]


def test_the_code_of_every_patch_in_the_manifest_exists():
    lazy = [patch.make for section in MANIFEST for patch in section.patches if hasattr(patch.make, "args")]
    assert len(lazy) > 100
    for make in lazy:
        load(make.args[1])


def test_a_patch_is_recorded_with_its_reason_once_it_applies(module_name, tmp_path, monkeypatch):
    monkeypatch.setenv("VREPRO_EVENTS", str(tmp_path / "events"))
    install(module_name, "supported")
    assert not (tmp_path / "events").exists()
    importlib.import_module(module_name)
    event = json.loads((tmp_path / "events").read_text())
    assert event == {"event": "patched", "name": f"{module_name}.supported", "reason": "a test needs it."}
