"""Loading the compiled engine where the cache or the temporary folder may not run programs, or can't be written."""

import ctypes
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusion_lfm.engine.backends.native import build

pytestmark = pytest.mark.cpu


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An empty cache and a temporary folder. Libraries in the folders of `noexec` fail to load, as on such a disk."""
    usual = build.kernels()
    library = Path(usual.library._name).read_bytes()
    state = SimpleNamespace(cache=tmp_path / "cache", temporary=tmp_path / "temporary", noexec=[], compilations=0)
    state.temporary.mkdir()
    state.checksum = usual.checksum(torch.arange(9))
    load_library = ctypes.CDLL

    def load_unless_noexec(path):
        if any(Path(path).is_relative_to(folder) for folder in state.noexec):
            raise OSError(f"{path}: failed to map segment from shared object")
        return load_library(path)

    def compile_quickly(*command):
        state.compilations += 1
        Path(command[command.index("-o") + 1]).write_bytes(library)

    monkeypatch.setenv("DIFFUSION_LFM_CACHE", str(state.cache))
    monkeypatch.setattr(tempfile, "tempdir", str(state.temporary))
    monkeypatch.setattr(ctypes, "CDLL", load_unless_noexec)
    monkeypatch.setattr(build, "_run", compile_quickly)
    monkeypatch.setattr(build, "_load", build._load.__wrapped__)  # Each call is a new start.
    return state


@pytest.mark.parametrize("noexec", ["cache", "temporary"])
def test_one_folder_that_runs_programs_is_enough(machine, noexec, caplog):
    machine.noexec = [getattr(machine, noexec)]
    caplog.set_level("INFO", "diffusion_lfm")
    for _ in range(2):
        assert build.kernels().checksum(torch.arange(9)) == machine.checksum
    assert machine.compilations == caplog.text.count("Compiling the native engine") == 1
    assert caplog.text.count("noexec does this. Set DIFFUSION_LFM_CACHE") == (2 if noexec == "cache" else 0)
    assert not list(machine.temporary.iterdir())


@pytest.mark.parametrize("cache", ["noexec", "unwritable"])
def test_without_such_a_folder_the_error_names_the_cause_and_the_cure(machine, cache):
    machine.noexec = [machine.temporary]
    if cache == "noexec":
        machine.noexec.append(machine.cache)
    else:
        machine.cache.write_text("a file is in the folder's place")
    with pytest.raises(RuntimeError, match=r"failed to map segment.*noexec.*DIFFUSION_LFM_CACHE or TMPDIR"):
        build.kernels()
    assert build.working_kernels() is None


def test_a_missing_temporary_folder_is_named(machine):
    machine.temporary.rmdir()
    with pytest.raises(RuntimeError, match=r"can't be compiled in a temporary folder.*Set TMPDIR"):
        build.kernels()


@pytest.mark.parametrize(
    ("system", "has_apples_tools", "first"),
    [("linux", False, "/usr/bin/cc"), ("darwin", True, "/usr/bin/cc"), ("darwin", False, "cc"), ("win32", False, "cc")],
)
def test_the_compiler_that_each_system_tries_first(monkeypatch, system, has_apples_tools, first):
    """The last word of ziglang's command is "cc"."""
    pytest.importorskip("ziglang")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(build, "sys", SimpleNamespace(platform=system, executable=sys.executable))
    monkeypatch.setattr(build, "shutil", SimpleNamespace(which=lambda name: f"/usr/bin/{name}"))
    monkeypatch.setattr(build, "_has_apples_tools", lambda: has_apples_tools)
    assert build._candidates()[0][-1] == first


def test_cc_may_name_a_windows_path_with_spaces(monkeypatch):
    monkeypatch.setattr(build, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setenv("CC", r'"C:\Program Files\LLVM\clang.exe" -march=haswell')
    assert build._candidates() == ((r"C:\Program Files\LLVM\clang.exe", "-march=haswell"),)
