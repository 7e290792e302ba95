"""Builds for a real AMD GPU, from a loopback index of made-up wheels and from tiny repositories."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.index import serve_folder, write_wheel
from tests.support.repositories import commit
from vrepro.builds import prepare, prepare_build, wheels
from vrepro.builds.cache import Cache
from vrepro.builds.compile import architectures
from vrepro.builds.installed import identify
from vrepro.builds.wheels import find_wheel
from vrepro.errors import UntestableError
from vrepro.process.tools import git
from vrepro.search.bisect.build_range import Revision
from vrepro.search.bisect.priors import changes_what_runs

pytestmark = pytest.mark.slow

# Stands in for vLLM's: the "binary" holds its source and what the build was told.
SETUP = """\
import os, pathlib, zipfile
told = [os.environ.get(name) for name in ("PYTORCH_ROCM_ARCH", "VLLM_TARGET_DEVICE", "VLLM_USE_PRECOMPILED")]
assert "MAX_JOBS" not in os.environ
kernel = pathlib.Path("csrc/k.cu").read_text()
assert "broken" not in kernel, "k.cu:1: error"
os.makedirs(os.environ["CCACHE_DIR"], exist_ok=True)
os.mkdir("dist")
with zipfile.ZipFile("dist/vllm-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("vllm/_C.so", f"{kernel.strip()} {told}")
"""


@pytest.fixture
def url(tmp_path):
    with serve_folder(tmp_path / "index") as url:
        yield url


@pytest.fixture
def publish(tmp_path, monkeypatch, url):
    """Puts a wheel whose binary holds `kernel` in the default index, under a hash or a release."""
    monkeypatch.delenv("VREPRO_ROCM_INDEX", raising=False)
    monkeypatch.setattr(wheels, "OFFICIAL_INDEX", f"{url}/rocm")
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{url}/empty")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))

    def publish(name, kernel, variant="rocm721", hip="'7.2.1'", built_at=None, requires=""):
        version = f"{name}+{variant}" if "." in name else f"0.9.1.dev1+g{(built_at or name)[:9]}.{variant}"
        folder = tmp_path / "index" / "rocm" / name / variant
        files = {"vllm/__init__.py": "", "vllm/_C.so": kernel, "vllm/_version.py": f"version = '{version}'"}
        write_wheel(folder, "vllm", version, files, f"Requires-Dist: torch==2.0+git1\n{requires}")
        write_wheel(
            folder, "torch", "2.0+git1", {"torch/__init__.py": "", "torch/version.py": f"hip = {hip}"}
        )

    return publish


@pytest.fixture
def build(tmp_path, monkeypatch):
    """On a node that has no vLLM, no index and no compiler until a test gives it one."""
    monkeypatch.setenv("VREPRO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setattr(prepare, "find_installed", lambda: None)
    with Cache() as cache:

        def build(rev, patches=(), **options):
            spec = f"{tmp_path / 'repo'}@{rev}" if len(rev) == 40 and "/" not in rev else rev
            return prepare_build(spec, patches, cache, on_amd=True, **options)

        yield build


@pytest.fixture
def commits(tmp_path):
    """A first commit, one that changes Python, and one that changes a kernel."""
    first = {"vllm/__init__.py": "", "vllm/a.py": "a = 1\n", "csrc/k.cu": "k1\n", "setup.py": SETUP}
    return [
        commit(tmp_path / "repo", files) for files in (first, {"vllm/a.py": "a = 2\n"}, {"csrc/k.cu": "k2\n"})
    ]


@pytest.fixture
def installed(publish, build, commits, monkeypatch):
    """The node has the first commit installed, and no index."""
    publish(commits[0], "k1")
    python = build(commits[0]).python
    found = python, identify(python)
    monkeypatch.setattr(prepare, "find_installed", lambda: found)
    monkeypatch.setenv("VREPRO_ROCM_INDEX", "")


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    (tmp_path / "rocm" / "bin").mkdir(parents=True)
    (tmp_path / "rocm" / "bin" / "hipcc").touch(0o755)
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx950")
    monkeypatch.setenv("VLLM_USE_PRECOMPILED", "1")
    monkeypatch.setenv("MAX_JOBS", "16")


def contents(build):
    return (build.package / "a.py").read_text().strip(), (build.package / "_C.so").read_text()


def test_a_wheel_serves_its_commit_and_those_with_the_same_native_code(publish, build, commits):
    publish(commits[0], "k1")
    later = build(commits[1])
    assert contents(later) == ("a = 2", "k1") and commits[0][:9] in later.unchecked[0]
    own = build(commits[0])
    assert contents(own) == ("a = 1", "k1") and own.python == later.python and not own.unchecked
    with pytest.raises(UntestableError, match=f"has no wheel for it.*rocm:nightly-{commits[2]}"):
        build(commits[2])


def test_a_later_commits_wheel_serves_too_whatever_it_changes_that_is_not_run(
    publish, build, commits, tmp_path
):
    files = {"vllm/a.py": "a = 3\n", "rust/main.rs": "r", "csrc/cpu/k.cpp": "c", "vllm/_custom_ops.py": ""}
    publish(nightly := commit(tmp_path / "repo", files), "k2")
    borrowed = build(commits[2])
    assert contents(borrowed) == ("a = 2", "k2") and nightly[:9] in borrowed.unchecked[0]
    with pytest.raises(UntestableError, match="has no wheel for it"):
        build(commits[2], env={"VLLM_USE_RUST_FRONTEND": "1"})
    with pytest.raises(UntestableError, match="has no wheel for it"):
        build(commits[1])


def test_a_node_that_cannot_reach_the_default_index_compiles(
    installed, compiler, build, commits, monkeypatch
):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/rocm"
        monkeypatch.setenv("VREPRO_ROCM_INDEX", url)
        with pytest.raises(UntestableError, match="check VREPRO_ROCM_INDEX"):
            build(commits[2])
        monkeypatch.delenv("VREPRO_ROCM_INDEX")
        monkeypatch.setattr(wheels, "OFFICIAL_INDEX", url)
        assert contents(build(commits[2]))[1].startswith("k2")


def test_a_release_is_its_rocm_wheel_or_a_refusal(publish, build):
    publish("0.9.0", "released")
    release = build("0.9.0")
    imported = subprocess.check_output([release.python, "-I", "-c", "import vllm; print(vllm.__path__[0])"])
    assert imported.decode().strip() == str(release.package) and release.version == "0.9.0+rocm721"
    with pytest.raises(UntestableError, match=r"only a CUDA build.*rocm:v0\.9\.1"):
        build("0.9.1")


def test_the_wrong_wheel_is_never_taken(publish, build, commits):
    publish(commits[2], "k1", built_at=commits[0])
    assert find_wheel(commits[2], os.environ) is None
    publish("0.9.0", "cuda", hip="None")
    with pytest.raises(UntestableError, match="not built for ROCm"):
        build("0.9.0")


def test_the_newest_rocm_is_taken_unless_one_is_named(publish):
    for variant in ("rocm700", "rocm721"):
        publish("0.9.0", "", variant)
    assert find_wheel("0.9.0", os.environ).index.endswith("rocm721")
    wheel = find_wheel("0.9.0", {**os.environ, "VREPRO_ROCM_VARIANT": "rocm700"})
    assert wheel.index.endswith("rocm700") and wheel.python == f"3.{sys.version_info.minor}"


def test_the_installed_vllm_serves_only_the_same_native_code(installed, build, commits, tmp_path):
    assert contents(build(commits[1])) == ("a = 2", "k1")
    with pytest.raises(UntestableError, match=r"native code differs .*csrc/k\.cu(.|\n)*needs hipcc"):
        build(commits[2])
    git(tmp_path / "repo", "reset", "--quiet", "--hard", commits[1])
    bump = commit(tmp_path / "repo", {"docker/Dockerfile.rocm_base": 'ARG AITER_BRANCH="v0.2.0"\n'})
    assert "pins AITER v0.2.0, but none is there" in build(bump).unchecked[-1]


def test_a_source_build_is_made_once_for_its_native_code(installed, compiler, build, commits, tmp_path):
    assert contents(build(commits[2])) == ("a = 2", "k2 ['gfx950', 'rocm', None]")
    later = build(commit(tmp_path / "repo", {"vllm/a.py": "a = 3\n"}))
    assert contents(later)[0] == "a = 3" and later.native == f"a source build of {commits[2][:9]}"
    assert (tmp_path / "cache" / "jit" / "compiler" / "ccache").is_dir()
    (tmp_path / "repo" / "csrc" / "k.cu").write_text("edited\n")
    assert contents(build(str(tmp_path / "repo")))[1].startswith("edited")


def test_a_patch_carries_a_build_fix(installed, compiler, build, tmp_path):
    broken = commit(tmp_path / "repo", {"csrc/k.cu": "broken\n"})
    with pytest.raises(UntestableError, match=r"--patch(.|\n)*k\.cu:1: error"):
        build(broken)
    (tmp_path / "fix.patch").write_text("--- a/csrc/k.cu\n+++ b/csrc/k.cu\n@@ -1 +1 @@\n-broken\n+mended\n")
    assert contents(build(broken, [tmp_path / "fix.patch"]))[1].startswith("mended")


def test_aiter_comes_whole_at_the_pinned_tag(installed, build, commits, tmp_path):
    pinned = commit(tmp_path / "aiter", {"aiter/__init__.py": "", "csrc/moe.cu": "old"})
    git(tmp_path / "aiter", "tag", "v0.2.0")
    commit(tmp_path / "aiter", {"csrc/moe.cu": "new"})
    with pytest.raises(UntestableError, match="which AITER this vLLM pins"):
        build(commits[0], aiter=f"{tmp_path / 'aiter'}@pinned")
    git(tmp_path / "repo", "reset", "--quiet", "--hard", commits[1])
    bump = commit(tmp_path / "repo", {"docker/Dockerfile.rocm_base": "ARG AITER_BRANCH=v0.2.0\n"})
    aiter = build(bump, aiter=f"{(tmp_path / 'aiter').as_uri()}@pinned").aiter
    assert aiter.commit == pinned and (aiter.path / "csrc" / "moe.cu").read_text() == "old"


def test_the_architecture_comes_from_the_driver(monkeypatch):
    cards = [{"gfx_target_version": number} for number in (90500, 90010, 90500)]
    monkeypatch.setattr("vrepro.builds.compile.amd_gpu_properties", lambda: cards)
    assert architectures({}) == "gfx90a;gfx950"
    assert architectures({"PYTORCH_ROCM_ARCH": "gfx942;gfx950:xnack+;gfx1100"}) == "gfx950:xnack+"
    assert architectures({"PYTORCH_ROCM_ARCH": "gfx942"}) == "gfx942"


def test_a_wheel_gets_the_kernels_that_the_image_pins_and_a_bisect_sees_their_bump(publish, build, tmp_path):
    kernels, built = tmp_path / "kernels", []
    # The package is its own build backend, so that nothing else need be on the index.
    backend = "import glob, shutil, os\ndef build_wheel(to, *_):\n"
    backend += "    return os.path.basename(shutil.copy(glob.glob('*/*.whl')[0], to))\n"
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    for version in ("1", "2"):
        shutil.rmtree(kernels / "amd-kernels", ignore_errors=True)
        write_wheel(kernels, "amd-kernels", version, {"amd_kernels.py": version})
        commit(kernels, {"backend.py": backend, "pyproject.toml": project})
        git(kernels, "tag", f"v{version}")
        dockerfile = f'ARG REPO="{kernels.as_uri()}"\nARG TAG="v{version}"\n'
        dockerfile += 'RUN pip install --no-deps \\\n  "amd-kernels @ git+${REPO}@${TAG}"\n'
        files = {"vllm/__init__.py": "", "requirements/common.txt": "x", "docker/Dockerfile.rocm": dockerfile}
        built.append(commit(tmp_path / "repo", files))
    publish(built[0], "k1")
    assert [(build(one).added[0] / "amd_kernels.py").read_text() for one in built] == ["1", "2"]
    assert changes_what_runs(Revision("bump", files=("docker/Dockerfile.rocm",)), compiled=True)
    shutil.rmtree(kernels)
    unreachable = build(commit(tmp_path / "repo", {"docker/Dockerfile.rocm": dockerfile.replace("v2", "v3")}))
    assert "This build's image has amd-kernels v3, but none is here." in unreachable.unchecked


def test_a_wheel_that_brings_rocm_as_packages_gets_its_headers_too(publish, build, url, tmp_path):
    dockerfile = f'ARG ROCM_RELEASE_WHEELS_MULTIARCH_URL="{url}/sdk/" # AMD\'s own\n'
    files = {
        "vllm/__init__.py": "",
        "requirements/common.txt": "x",
        "docker/Dockerfile.rocm_base": dockerfile,
    }
    publish(head := commit(tmp_path / "repo", files), "k1", requires="Requires-Dist: rocm-sdk-core\n")
    unpack = "import os, rocm_sdk_devel as d; os.mkdir(os.path.dirname(d.__file__) + '/_rocm_sdk_devel')"
    write_wheel(tmp_path / "index/rocm" / head / "rocm721", "rocm-sdk-core", "10.1", {"rocm_sdk.py": unpack})
    with pytest.raises(UntestableError, match="ROCm's headers"):
        build(head)
    write_wheel(tmp_path / "index/sdk", "rocm-sdk-devel", "10.1", {"rocm_sdk_devel.py": ""})
    assert Path(build(head).variables["ROCM_PATH"]).is_dir() and build(head).variables
