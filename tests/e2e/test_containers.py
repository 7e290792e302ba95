"""`image:` builds on a real Podman, with images made here from this Python. No GPU is passed in."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

from tests.support.command import wait_until
from tests.support.repositories import STAND_IN_SERVER, commit
from vrepro.builds import prepare_build
from vrepro.builds.cache import Cache

pytestmark = pytest.mark.slow

# Podman's defaults raise limits, which a sandbox may not.
SETTINGS = '[containers]\ndefault_ulimits=["nofile=4096:4096","nproc=4096:4096"]\n[engine]\nruntime="runc"\n'
SITE = sysconfig.get_path("purelib", vars={"base": sys.base_prefix})


def podman(*words):
    return subprocess.run(["podman", *words], capture_output=True, text=True)


def import_image(name, site_files, folder):
    """Holds Python, its libraries and those files: neither vrepro nor Ray."""
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    linked = subprocess.check_output(["ldd", python, *library.glob("lib-dynload/*.so")], text=True)
    shared = set(map(Path, re.findall(r"(/\S+) \(0x", linked)))
    system = next(path.parent for path in shared if path.name.startswith("libc."))
    shared |= {
        path
        for stem in ("stdc++", "gcc_s", "rt", "dl", "pthread", "util")
        for path in system.glob(f"lib{stem}.so.?")
    }
    left_out = {"site-packages", "test", "__pycache__"}
    with tarfile.open(folder / "image.tar", "w", dereference=True) as image:
        image.add(
            library,
            filter=lambda one: (
                None if left_out & set(Path(one.name).parts) or one.name.endswith(".a") else one
            ),
        )
        for path in (*shared, python):
            image.add(path)
        image.add(python, python.with_name("python3"))
        for inside, text in site_files.items():
            (folder / "file").write_text(text)
            image.add(folder / "file", f"{SITE}/{inside}")
    assert podman("import", f"--change=ENV=PATH={python.parent}", folder / "image.tar", name).returncode == 0
    return name


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    if not (shutil.which("podman") and shutil.which("runc")):
        pytest.skip("needs podman and runc")
    folder = tmp_path_factory.mktemp("image")
    (folder / "containers.conf").write_text(SETTINGS)
    files = STAND_IN_SERVER | {
        "vllm/_version.py": "version = '0.1.dev0+gabc1234'\n",
        "vllm/kernels.so": "compiled",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
        patch.setenv("VREPRO_CONTAINER_ENGINE", "podman")
        if podman("info").returncode:
            pytest.skip("Podman does not work here")
        name = import_image(f"localhost/vrepro-test-{os.getpid()}", files, folder)
        try:
            if (tried := podman("run", "--rm", "--network=host", name, "python3", "-V")).returncode:
                pytest.skip(f"Podman runs no container here: {tried.stderr}")
            yield name
        finally:
            podman("rmi", "--force", name)


def containers_of(image):
    return podman("ps", "--all", "--quiet", f"--filter=ancestor={image}").stdout.split()


def test_an_image_serves_takes_a_patch_and_is_recorded(run, image, tmp_path):
    probe = "import importlib.util, os, vllm._version as v\nassert not importlib.util.find_spec('ray')\n"
    probe += "assert v.patched and os.environ['KNOB'] == 'a b; $c' and 'OF_THE_NODE' not in os.environ\n"
    (tmp_path / "probe.py").write_text(
        probe + "assert open(v.__file__.replace('_version.py', 'kernels.so')).read()"
    )
    (tmp_path / "fix.patch").write_text(
        "--- a/vllm/_version.py\n+++ b/vllm/_version.py\n@@ -1 +1,2 @@\n"
        " version = '0.1.dev0+gabc1234'\n+patched = True\n"
    )
    scenario = {
        "name": "s",
        "model": "some/model",
        "env": {"KNOB": "a b; $c"},
        "steps": [{"requests": {}}, {"script": "probe.py"}],
    }
    done = run(
        scenario,
        "--build",
        f"image:{image}",
        "--patch",
        tmp_path / "fix.patch",
        embedded=True,
        OF_THE_NODE="1",
    )
    assert done.failure is None
    assert (done.result["build"]["commit"], done.result["build"]["image_digest"][:7]) == (
        "abc1234",
        "sha256:",
    )
    assert not containers_of(image)


@pytest.mark.extended
def test_a_second_run_finds_what_aiter_built_in_the_first(run, image, tmp_path):
    probe = "import os, pathlib\nmodule = pathlib.Path(os.environ['AITER_JIT_DIR'], 'module_moe.so')\n"
    (tmp_path / "probe.py").write_text(probe + "print('found', module.exists(), os.getuid())\nmodule.touch()")
    scenario = {"name": "s", "build": f"image:{image}", "steps": [{"name": "jit", "script": "probe.py"}]}
    for is_second in (False, True):
        done = run(scenario, VREPRO_CACHE=str(tmp_path / "cache"), embedded=True)
        assert f"found {is_second} {os.getuid()}" in (done.folder / "step-jit.log").read_text()


@pytest.mark.extended
def test_pytest_is_provided_inside_an_image(run, image, tmp_path):
    test = "import importlib.util, vllm._version\n"
    test += "def test_inside():\n    assert not importlib.util.find_spec('ray')\n"
    commit(tmp_path / "sources", {"tests/test_a.py": test})
    scenario = {
        "name": "s",
        "build": f"image:{image}",
        "tests_from": "sources",
        "steps": [{"pytest": "tests"}],
    }
    done = run(scenario, embedded=True)
    assert done.failure is None and done.records("tests.jsonl")[0]["outcome"] == "passed"


def test_the_container_goes_when_the_command_is_killed(start, image):
    started = start(
        {"name": "s", "model": "m", "build": f"image:{image}", "flags": {"misbehave": "hang"}}, embedded=True
    )
    started.wait_for("holding a request")
    assert containers_of(image)
    started.process.send_signal(signal.SIGKILL)
    wait_until(lambda: not containers_of(image), 30)


@pytest.mark.extended
def test_real_vllm_boots_in_a_container(run, image, tmp_path):
    with Cache() as cache:
        build = prepare_build("0.36.0", [], cache)
        # The cache is mounted, so the image can borrow 6 GB of dependencies from it.
        paths = [build.tree, *build.python.parents[1].glob("lib/*/site-packages")]
        name = import_image(f"{image}-vllm", {"vllm.pth": "\n".join(map(str, paths))}, tmp_path)
        try:
            done = run("glm-boot", "--build", f"image:{name}", embedded=True)
            assert (done.failure, containers_of(name)) == (None, [])
        finally:
            podman("rmi", "--force", name)
    assert done.result["build"]["version"] == "0.36.0" and done.result["metrics"]["kv_cache_gib"] > 200
