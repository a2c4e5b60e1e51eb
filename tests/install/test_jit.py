"""The build at first use: its cache, its lock, and what is said when it cannot be done."""

import os
import re
import time

import pytest

from fusednorm._build import jit, toolchain
from tests.install.project import (
    COMPILING,
    FIRST_USE,
    PRELUDE,
    make_project,
    require_toolchain,
    start,
    use,
)


@pytest.fixture
def project(tmp_path):
    require_toolchain()
    return make_project(tmp_path)


def test_eight_processes_build_once_and_later_ones_need_no_compiler(project):
    output = use(
        project,
        f"""
        children = []
        for _ in range(8):
            if (child := os.fork()) == 0:
                {FIRST_USE}
                sys.stdout.flush()
                os._exit(0)
            children.append(child)
        assert all(os.waitpid(child, 0)[1] == 0 for child in children)
        toolchain.cuda_home = lambda: None
        {FIRST_USE}
        """,
    )
    assert output.count(f"{COMPILING} for sm_90, because no prebuilt extension") == 1
    assert output.count(f"JIT ({project}/cache/fusednorm/torch-") == 9


def test_a_killed_build_does_not_block_the_next(project):
    cache = project / "cache"
    victim = start("-c", PRELUDE + FIRST_USE, cwd=project, TORCH_EXTENSIONS_DIR=cache)
    while not any(cache.glob("*/*/*/build.ninja")):
        assert victim.poll() is None, victim.communicate()[0]
        time.sleep(0.01)
    victim.kill()
    victim.communicate()

    output = use(project, FIRST_USE)
    assert COMPILING in output
    assert "JIT (" in output
    assert not any(cache.glob("*/*/*/build.ninja"))


def test_mixed_gpus_are_served_one_by_one(project):
    output = use(
        project,
        """
        first, second = (build.get(torch.device("cuda", index)) for index in (0, 1))
        assert first is second
        # The hot path must not send the old card's tensors to kernels that cannot run there.
        assert build.loaded is None
        print(build.why_not(torch.device("cuda", 2)))
        """,
        PRETEND_GPUS="90,80,61",
    )
    assert output.count(COMPILING) == 1 and f"{COMPILING} for sm_80, sm_90, because" in output
    assert "need a GPU of sm_70 or newer, and this one is sm_61" in output


def test_a_passing_cuda_error_is_not_taken_for_a_wrong_gpu(project):
    output = use(
        project,
        """
        os.environ["PRETEND_ERROR"] = "out of memory"
        assert not build.is_available() and "out of memory" in build.why_not(cuda)
        try:
            build.get(cuda)
        except RuntimeError as error:
            print("raised:", error)
        del os.environ["PRETEND_ERROR"]
        assert build.is_available()
        """,
    )
    assert "raised: out of memory" in output
    assert output.count(COMPILING) == 1 and "plain PyTorch" not in output


def test_a_compiler_error_is_summarised_logged_and_not_retried(project):
    (project / "csrc" / "module.cpp").write_text("#error planted\n")
    output = use(project, FIRST_USE, FIRST_USE)
    assert output.count(COMPILING) == 1
    assert output.count("fusednorm is using plain PyTorch") == 1
    [log] = project.glob("cache/*/*/build.log")
    assert re.search(f"#error planted.*its output is in {re.escape(str(log))}", output)
    assert "#error planted" in log.read_text()


def test_without_nvcc_a_cuda_call_warns_once_or_raises_if_strict(project):
    output = use(
        project,
        """
        import warnings
        warnings.simplefilter("always")
        toolchain.cuda_home = lambda: None
        assert build.get(torch.device("cpu")) is None
        assert build.get(cuda) is None and build.get(cuda) is None
        assert not build.is_available()

        os.environ["FUSEDNORM_STRICT"] = "1"
        assert build.get(torch.device("cpu")) is None
        try:
            build.get(cuda)
        except RuntimeError as error:
            print("raised:", error)
        """,
    )
    assert len(re.findall("RuntimeWarning: .*no working nvcc.*set CUDA_HOME", output)) == 1
    assert re.search("raised: .*FUSEDNORM_STRICT=1.*no working nvcc", output)


def test_disabled_means_no_build_no_warning_and_no_error(project):
    code = "print(build.get(cuda), build.why_not(cuda))"
    output = use(project, code, FUSEDNORM_DISABLE=1, FUSEDNORM_STRICT=1)
    assert output.splitlines()[-1] == "None FUSEDNORM_DISABLE=1 is set"
    assert "RuntimeWarning" not in output
    assert not (project / "cache").exists()


@pytest.mark.parametrize(
    ("listed", "gpus", "codes"),
    [
        ("", [90], "sm_90"),
        ("8.0;9.0", [86], "sm_86"),
        ("7.5+PTX", [90], "sm_90"),
        ("10.0f", [80], "sm_80"),
        ("", [61, 80], "sm_80"),
        ("", [130], "compute_90 sm_90"),  # This GPU is newer than nvcc.
    ],
)
def test_the_build_targets_the_gpus_in_use(monkeypatch, tmp_path, listed, gpus, codes):
    from torch.utils import cpp_extension

    def load(extra_cuda_cflags, **_):
        # Torch 2.8 adds these flags to those that it is given, and later releases do not.
        flags = {*extra_cuda_cflags, *cpp_extension._get_cuda_arch_flags()}
        found = sorted(flag.rpartition("=")[2] for flag in flags if "gencode" in flag)
        raise RuntimeError(" ".join(found))

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    monkeypatch.setattr(toolchain, "nvcc_architectures", lambda: [75, 80, 86, 90])
    monkeypatch.setattr(cpp_extension, "load", load)
    with pytest.raises(RuntimeError, match="the compiler failed"):
        jit._build(tmp_path, gpus, "")
    assert (tmp_path / "build.log").read_text() == codes
    assert os.environ["TORCH_CUDA_ARCH_LIST"] == listed


def test_a_gpu_older_than_nvcc_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "nvcc_architectures", lambda: [75, 80])
    with pytest.raises(RuntimeError, match="cannot compile for sm_70; install an older"):
        jit._build(tmp_path, [70], "")


def test_the_cache_tells_torches_sources_and_gpus_apart(monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "CSRC", make_project(tmp_path) / "csrc")
    hopper = [90]
    folders = [jit._cache_folder(hopper), jit._cache_folder([80])]
    assert jit._cache_folder(hopper) == folders[0]
    (toolchain.CSRC / "detail" / "architecture.h").write_text("// edited\n")
    folders.append(jit._cache_folder(hopper))
    monkeypatch.setattr("torch.__version__", "9.9.9")
    folders.append(jit._cache_folder(hopper))
    assert len(set(folders)) == 4
