"""The C on its own: `checks/` for each instruction set, compiler and sanitiser, and the interface as ctypes sees it."""

import ctypes
import importlib.util
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from diffusion_lfm.engine.backends.native import abi
from diffusion_lfm.engine.backends.native.build import FLAGS, FOLDER, SOURCES

pytestmark = [pytest.mark.outside, pytest.mark.cpu]

CHECKS = sorted(Path(__file__).with_name("checks").glob("*.c"))
NAMES = ["products", "best", "halves", "quantize", "checksum", "forests", "faults", "adapter", "pool", "squeeze"]
# The tests of the backend run the fully optimised build. These must compile quickly.
STRICT = (*FLAGS, "-O1", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror", f"-I{FOLDER}")
GCC, ARM_GCC, ZIG = ("gcc",), ("aarch64-linux-gnu-gcc",), (sys.executable, "-m", "ziglang", "cc")
NATIVE = "-mcpu=native" if platform.machine().lower() in ("arm64", "aarch64") else "-march=native"
AVX2, AVX512 = ("avx2", "fma", "f16c"), ("avx2", "fma", "f16c", "avx512f", "avx512bw")
X86 = {"avx2": AVX2, "avx2-vnni": (*AVX2, "avxvnni"), "avx512": AVX512, "avx512-vnni": (*AVX512, "avx512vnni")}


def execute(*command):
    missing = "ziglang" in command and not importlib.util.find_spec("ziglang")
    if missing or not shutil.which(command[0]):
        pytest.skip(f"{'ziglang' if missing else command[0]} is not installed")
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, f"{result.stdout[-500:]}{result.stderr[:4000]}"
    return result.stdout


def check(folder, compiler, *flags, runner=()):
    """Build and run all checks. Returns the name of the instruction set that they ran on."""
    execute(*compiler, *STRICT, *flags, "-pthread", *SOURCES, *CHECKS, "-o", folder / "checks", "-lm")
    instruction_set, *passed = execute(*runner, folder / "checks").split()
    assert passed == NAMES
    return instruction_set


@pytest.mark.parametrize("name", X86)
def test_x86(tmp_path, name):
    macros = execute(*GCC, NATIVE, "-E", "-dM", "-x", "c", FOLDER / "engine.h").split()
    if lacking := [feature for feature in X86[name] if f"__{feature.upper()}__" not in macros]:
        pytest.skip(f"this CPU or its compiler lacks {', '.join(lacking)}")
    assert check(tmp_path, GCC, "-march=x86-64", *(f"-m{feature}" for feature in X86[name])) == name.split("-")[0]


def test_portable(tmp_path):
    assert check(tmp_path, GCC, "-DPORTABLE") == "portable"


@pytest.mark.parametrize(("architecture", "cpu"), [("armv8-a", "cortex-a53"), ("armv8.2-a+dotprod", "neoverse-n1")])
def test_neon_emulated(tmp_path, architecture, cpu):
    runner = "qemu-aarch64", "-cpu", cpu
    assert check(tmp_path, ARM_GCC, f"-march={architecture}", "-static", runner=runner) == "neon"


def test_clang(tmp_path):
    check(tmp_path, ZIG, NATIVE)


def test_addresses_and_undefined_behaviour(tmp_path):
    check(tmp_path, GCC, NATIVE, "-Og", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")


@pytest.mark.parametrize(("target", "cpu"), [("aarch64-macos", "apple_m1"), ("x86_64-macos", "haswell")])
def test_the_library_links_for_macos(tmp_path, target, cpu):
    execute(*ZIG, *STRICT, "-target", target, f"-mcpu={cpu}", "-shared", *SOURCES, "-o", tmp_path / "engine", "-lm")
    assert all(name.encode() in (tmp_path / "engine").read_bytes() for name in abi.FUNCTIONS)


def test_the_sources_compile_for_windows(tmp_path):
    """Linking would first build MinGW's runtime, which takes longer than all the other tests here."""
    for source in SOURCES:
        execute(*ZIG, *STRICT, "-target", "x86_64-windows-gnu", "-mcpu=haswell", "-c", source, "-o", tmp_path / "o.obj")
        assert (tmp_path / "o.obj").read_bytes().startswith(b"\x64\x86")  # COFF, for x86-64


def test_ctypes_sees_what_the_compiler_sees(tmp_path):
    header = re.sub(r"/\*.*?\*/", "", (FOLDER / "engine.h").read_text(), flags=re.DOTALL)
    expected = {"CANDIDATES": abi.CANDIDATES, "DENOISED": abi.DENOISED} | {one.name: one for one in abi.Format}
    kinds = {abi.Size: 1, abi.Real: 2}
    for name in re.findall(r"typedef struct \{.*?\} (\w+);", header, re.DOTALL):
        struct = getattr(abi, name)
        expected[f"sizeof({name})"] = ctypes.sizeof(struct)
        for field, kind in struct._fields_:
            expected[f"offsetof({name}, {field})"] = getattr(struct, field).offset
            expected[f"_Generic(({name}){{0}}.{field}, int64_t: 1, double: 2, default: 0)"] = kinds.get(kind, 0)
    for code, word in {-1: "token", -2: "parent", -3: "cell", -4: "position", -5: "segment"}.items():
        assert word in abi.FAULTS[code]
        expected[f"BAD_{word.upper()}"] = code
    assert len(set(re.findall(r"BAD_\w+", header))) == len(abi.FAULTS)
    lines = [f'_Static_assert({question} == {int(answer)}, "abi.py differs");' for question, answer in expected.items()]
    (tmp_path / "abi.c").write_text("\n".join(["#include <stddef.h>", '#include "engine.h"', *lines]))
    execute(*GCC, "-std=c11", f"-I{FOLDER}", "-fsyntax-only", tmp_path / "abi.c")

    declared = {name: own.split(",") for name, own in re.findall(r"API int64_t (\w+)\((.*?)\);", header, re.DOTALL)}
    found = {name: ["*" not in one for one in own if "Resources" not in one] for name, own in declared.items()}
    assert found == {name: [one is abi.Size for one in own] for name, own in abi.FUNCTIONS.items()}
