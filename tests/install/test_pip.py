"""Installing with pip, and what becomes of the prebuilt extension when its world changes."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import venv

import pytest

from fusednorm._build import toolchain
from tests.install.project import (
    COMPILING,
    FIRST_USE,
    PACKAGE,
    ROOT,
    environment,
    make_project,
    needs_checkout,
    pip_install,
    python,
    require_toolchain,
    use,
)

pytestmark = needs_checkout
OFFLINE = "--no-build-isolation"
WITHOUT_NVCC = "toolchain.cuda_home = lambda: None"


def build_sdist(project, folder):
    code = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
    python("-c", code, cwd=project, FUSEDNORM_SKIP_BUILD=1)
    [sdist] = folder.glob("*.tar.gz")
    return sdist


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    require_toolchain()
    folder = tmp_path_factory.mktemp("installed")
    sdist = build_sdist(make_project(folder / "project"), folder)
    pip_install(sdist, folder / "site", OFFLINE, TORCH_CUDA_ARCH_LIST="3.5 8.0;")
    return folder / "site"


@pytest.fixture
def site(installed, tmp_path):
    """The stand-in, installed from its sdist for sm_80."""
    return shutil.copytree(installed, tmp_path / "site")


def test_plain_pip_install_from_git_compiles_against_the_users_torch(tmp_path):
    require_toolchain()
    wheels = tmp_path / "wheels"
    download = ["pip", "download", "--retries=0", "--timeout=10", "-d", wheels]
    fetched = subprocess.run([sys.executable, "-m", *download, "setuptools", "ninja"])
    if fetched.returncode or not shutil.which("git"):
        pytest.skip("needs git, and an index or PIP_FIND_LINKS for pip's isolated build")
    project = make_project(tmp_path / "project")
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Stand-in"]):
        subprocess.run([*git, *command], check=True)

    site = tmp_path / "site"
    log = pip_install(f"git+file://{project}", site, "--no-index", "--find-links", wheels)
    assert "no GPU is visible" in log
    output = use(site, FIRST_USE)
    assert f"prebuilt ({site}/fusednorm/_C." in output
    assert COMPILING not in output


def test_a_checkout_uses_the_installed_binary_only_while_the_sources_match(site, tmp_path):
    checkout = make_project(tmp_path / "checkout")
    settings = {"PYTHONPATH": site, "PRETEND_GPUS": 80}
    output = use(checkout, "print(build.__file__)", FIRST_USE, **settings)
    assert f"{checkout}/fusednorm/_build/extension.py" in output
    assert f"prebuilt ({site}/fusednorm/_C." in output

    (checkout / "csrc" / "detail" / "new.h").touch()
    assert "built from other sources" in use(checkout, WITHOUT_NVCC, FIRST_USE, **settings)


def test_another_gpu_rebuilds_from_the_shipped_sources(site):
    output = use(site, FIRST_USE, PRETEND_GPUS=90, TORCH_CUDA_ARCH_LIST="8.0")
    assert re.search(f"{COMPILING} for sm_90, because .*not built for sm_90", output)
    assert "JIT (" in output


def test_another_torch_rebuilds_and_never_opens_the_old_binary(site):
    [binary] = site.glob("fusednorm/_C.*.so")
    stamp = toolchain.stamp_path(binary)
    stamp.write_text(json.dumps({**json.loads(stamp.read_text()), "torch": "2.0.1"}))
    opened = f"assert {str(binary)!r} not in open('/proc/self/maps').read()"
    output = use(site, FIRST_USE, opened, PRETEND_GPUS=80)
    assert re.search(f"{COMPILING} .*was built for torch 2.0.1, not ", output)
    assert "JIT (" in output


def test_a_damaged_binary_is_explained(site):
    [binary] = site.glob("fusednorm/_C.*.so")
    binary.write_bytes(b"damaged")
    output = use(site, WITHOUT_NVCC, FIRST_USE, PRETEND_GPUS=80)
    assert re.search("plain PyTorch .*prebuilt extension does not load.*no working nvcc", output)


def test_without_a_compiler_it_installs_and_says_what_that_means(tmp_path):
    site = tmp_path / "site"
    log = pip_install(make_project(tmp_path / "project"), site, OFFLINE, CXX="no-such-compiler")
    assert re.search("not compiling the CUDA kernels now: .*first CUDA call will try", log)
    assert not any(site.glob("fusednorm/_C.*.so"))
    assert "'no-such-compiler' was not" in toolchain.skipped_path(site / "fusednorm").read_text()
    assert (site / "fusednorm" / "csrc" / "detail" / "architecture.h").exists()


def test_the_first_use_says_that_an_isolated_build_hid_torch(tmp_path):
    # This environment is like those that uv and pip's venv-isolation build in: it has setuptools,
    # and no way to reach the user's packages.
    isolated, site = tmp_path / "isolated", tmp_path / "site"
    venv.create(isolated, symlinks=True)
    [packages] = isolated.glob("lib/*/site-packages")
    tools = importlib.metadata.distribution("setuptools")
    for name in {file.parts[0] for file in tools.files} - {".."}:
        (packages / name).symlink_to(tools.locate_file(name))
    project = make_project(tmp_path / "project")
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run(
        [isolated / "bin/python", "-c", build], cwd=project, env=environment(), check=True
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site, "zip")

    output = use(site, WITHOUT_NVCC, FIRST_USE)
    cause = "at installation, the build could not import torch.*venv-isolation"
    assert re.search(f"plain PyTorch .*{cause}.*pip install --no-build-isolation", output)


def test_the_real_sdist_installs_every_module_and_source(tmp_path):
    project = tmp_path / "project"
    for name in ("fusednorm", "csrc"):
        shutil.copytree(ROOT / name, project / name)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, project)
    site = tmp_path / "site"
    pip_install(build_sdist(project, tmp_path), site, OFFLINE, FUSEDNORM_SKIP_BUILD=1)

    wanted = {path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")}
    wanted |= {path.relative_to(ROOT) for path in (ROOT / "csrc").rglob("*.*")}
    assert [
        path for path in [*wanted, "py.typed"] if not (site / "fusednorm" / path).exists()
    ] == []
    assert "passed" in python("-m", "fusednorm", cwd=site)
