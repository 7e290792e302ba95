import importlib
import json
import sys
import uuid

import pytest

from vrepro_backends.described import patches, patching
from vrepro_backends.described.patching import Patch
from vrepro_backends.events import UntestableError

NEVER = "adjustments:never"


@pytest.fixture
def module_name(tmp_path, monkeypatch):
    name = f"target_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text("def supported(): return True\n")
    monkeypatch.syspath_prepend(tmp_path)
    return name


def test_a_patch_waits_for_its_module(module_name):
    patching.install([Patch(module_name, "supported", NEVER, "a test needs it.")])
    assert module_name not in sys.modules
    assert importlib.import_module(module_name).supported() is False


def test_a_late_patch_reaches_names_that_vllm_has_imported(module_name, monkeypatch):
    importer = type(sys)("vllm.importer")
    importer.supported = importlib.import_module(module_name).supported
    monkeypatch.setitem(sys.modules, "vllm.importer", importer)
    patching.install([Patch(module_name, "supported", NEVER, "a test needs it.")])
    assert importer.supported() is False


def test_a_patch_that_no_longer_applies_is_untestable_and_names_itself(module_name, tmp_path, monkeypatch):
    monkeypatch.setenv("VREPRO_EVENTS", str(tmp_path / "events"))
    patching.install([Patch(module_name, "Gone.method", NEVER, "a test needs it.")])
    with pytest.raises(UntestableError):
        importlib.import_module(module_name)
    event = json.loads((tmp_path / "events").read_text())
    assert event["event"] == "untestable"
    assert f"{module_name}.Gone.method" in event["reason"]


def test_an_optional_patch_is_skipped_where_the_tree_lacks_its_name(module_name):
    patching.install([Patch(module_name, "gone", NEVER, "a test needs it.", optional=True)])
    assert not hasattr(importlib.import_module(module_name), "gone")


def test_every_row_has_a_reason_and_a_replacement():
    for patch in (*patches.EVERYWHERE, *patches.ON_CPU, *patches.ON_NVIDIA, *patches.IN_WORKER):
        assert patch.reason.endswith("."), patch
        assert callable(patching.resolve(patch.by)), patch
