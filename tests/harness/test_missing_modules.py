"""Whose fault a missing module is, on a tiny tree that really raises each error."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.repositories import commit
from vrepro.builds import Build
from vrepro.builds.cache import Cache
from vrepro.builds.declared import imported_by
from vrepro.builds.requirements import Requirements
from vrepro.diagnose import diagnose_bytes
from vrepro.node.server.missing_modules import MissingModules

pytestmark = pytest.mark.slow

SOURCES = {
    "vllm/__init__.py": "",
    "vllm/third_party/vendored/__init__.py": "",
    "vllm/optional.py": "def has_mori():\n    return _has_module('x') or _has_module(\"mori\")\n"
    "def _has_module(name):\n    return False\ndef unused():\n    import nixl\n    import deep_ep\n",
    "requirements/common.txt": "pyyaml\n",
    "requirements/rocm.txt": "amd-quark==1\nmooncake-transfer-engine-rocm\n",
    "docker/Dockerfile.rocm": 'ARG A="https://example.invalid/ROCm/DeepEP.git"\nRUN pip install build\n'
    "RUN git clone https://example.invalid/ai-dynamo/nixl.git\n# pip install leftover\n",
    "docker/Dockerfile.rocm_base": 'ARG MORI_REPO="https://example.invalid/ROCm/mori.git"\n',
    "setup.py": 'CMakeExtension(name="vllm.cumem_allocator")\ndata = ["third_party/vendored/*"]\n'
    'setup(extras_require={"audio": ["soundfile>=1"]})\n',
}
GUARDED = (
    "try:\n    from {} import Thing\n    is_there = True\nexcept ImportError:\n    Thing = is_there = None\n"
)
OURS = {
    "import quark.torch": "quark",
    "import mooncake": "mooncake",
    "import soundfile": "soundfile",
    "from vllm import cumem_allocator": "vllm.cumem_allocator",
    "try:\n    import deep_ep\nexcept ImportError:\n    raise RuntimeError('no way')": "deep_ep",
    "from vllm.optional import has_mori\nassert has_mori()": "mori",
    "raise RuntimeError('MoRI kernels not found')": "mori",
    "NixlWrapper = None\nif NixlWrapper is None:\n    raise RuntimeError('unavailable')": "nixl",
    "raise ValueError('cumem allocator is not supported')": "vllm.cumem_allocator",
    GUARDED.format("nixl.api") + "agent = Thing()": "nixl",
    GUARDED.format("quark") + "if not is_there:\n    raise ValueError('cannot load this')": "quark",
}
THE_BUILDS = [
    "import undeclared",
    "import leftover",
    "import vllm.renamed",
    "import vllm.third_party.vendored.gone",
    "from vllm.optional import renamed",
    "from yaml import renamed",
    "import yaml.renamed",
    "raise ValueError('cannot build the memory pool')",
    "use_mori = None\nuse_mori.name",
    GUARDED.format("nixl") + "assert len([]) == 1",
    GUARDED.format("nixl") + "if not is_there:\n    [][0]",
    GUARDED.format("undeclared") + "Thing()",
]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    commit(tree := tmp_path_factory.mktemp("tree"), SOURCES)
    return Build("tree", "id", Path(sys.executable), tree / "vllm", requirements=Requirements.read(tree))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VREPRO_CACHE", str(tmp_path / "cache"))


def test_a_builds_imports_are_searched_once(build, tmp_path):
    with Cache() as cache:
        assert "mori" in imported_by(build, cache)
        assert "mori" in imported_by(replace(build, package=tmp_path / "gone"), cache)
        assert not imported_by(replace(build, id="other", package=tmp_path / "gone"), cache)


def judged(build, code, file="vllm/main.py"):
    tree = build.package.parent
    (tree / file).write_text(code + "\n")
    env = os.environ | {"PYTHONPATH": str(tree)}
    said = subprocess.run([sys.executable, "-P", tree / file], env=env, capture_output=True, check=False)
    return MissingModules(build, env, Cache()).judge(diagnose_bytes(said.stderr, failed=True).cause)


@pytest.mark.parametrize(("code", "module"), OURS.items())
def test_what_the_build_declares_and_we_lack_is_untestable(code, module, build):
    cause = judged(build, code)
    assert cause.kind == "environment" and f"needs {module}," in cause.title


@pytest.mark.parametrize("code", THE_BUILDS)
def test_any_other_error_stays_the_builds(code, build):
    assert judged(build, code).kind in ("python_exception", "invalid_config")


def test_a_package_that_a_script_lacks_says_nothing_of_the_build(build):
    assert "script.py imports undeclared" in judged(build, "import undeclared", "script.py").title


def test_without_requirements_of_its_own_a_build_is_not_blamed_for_a_package(build):
    borrowed = replace(build, requirements=replace(build.requirements, is_borrowed=True))
    assert judged(borrowed, "import undeclared").kind == "environment"
    assert judged(borrowed, "import vllm.renamed").kind == "python_exception"
