"""The C on its own: `checks/` for each instruction set, compiler and sanitiser, and the interface as ctypes sees it."""

import ctypes
import importlib.util
import platform
import re
import shutil
import subprocess
import sys
from enum import EnumMeta
from pathlib import Path

import pytest
from diffusion_lfm.engine.backends.native import abi
from diffusion_lfm.engine.backends.native.build import FLAGS, FOLDER, SOURCES
from diffusion_lfm.engine.model import cues, denoiser, memory
from diffusion_lfm.engine.model.batch import MASK, ROOT
from diffusion_lfm.engine.model.weight_formats import FORMATS, GROUP

pytestmark = [pytest.mark.outside, pytest.mark.cpu]

CHECKS = sorted(Path(__file__).with_name("checks").glob("*.c"))
NAMES = re.findall(r'\{"(\w+)", check_\w+\}', (CHECKS[0].parent / "main.c").read_text())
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
    assert passed == NAMES and {"products", "forests", "pool"} <= set(passed)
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


PUBLIC_HEADERS = sorted(f"{module.stem}.h" for module in Path(abi.__file__).parent.glob("[!_]*.py"))
INTERFACE = "".join((FOLDER / name).read_text() for name in PUBLIC_HEADERS)
HEADER = re.sub(r"/\*.*?\*/", "", INTERFACE, flags=re.DOTALL)


def assert_in_c(folder, expected):
    """Have a C program check that each expression has its value."""
    tests = [f'if (({question}) != {int(answer)}) puts("{question}");' for question, answer in expected.items()]
    includes = ["#include <stddef.h>", "#include <stdio.h>", *(f'#include "{name}"' for name in PUBLIC_HEADERS)]
    includes.append('#include "formats.h"')
    lines = [*includes, "int main(void) {", *tests, "}"]
    (folder / "abi.c").write_text("\n".join(lines))
    execute(*GCC, "-std=c11", "-DPORTABLE", f"-I{FOLDER}", folder / "abi.c", "-o", folder / "abi")
    assert execute(folder / "abi") == ""


def test_python_has_the_value_of_every_constant_in_the_header(tmp_path):
    expected = {
        "ALIGNMENT": memory.ALIGNMENT,
        "GROUP": GROUP,
        "FORMAT_COUNT": len(FORMATS),
        "MASK": MASK,
        "ROOT": ROOT,
    }
    for name, value in vars(abi).items():
        if isinstance(value, int):
            expected[name] = value
        elif isinstance(value, EnumMeta):
            expected |= value.__members__
    declared = re.findall(r"[A-Z]\w+", " ".join(re.findall(r"enum \{(.*?)\}", HEADER, re.DOTALL)))
    assert sorted(declared) == sorted(expected)
    assert_in_c(tmp_path, expected)

    assert set(abi.FAULT_CAUSES) == set(abi.Fault)
    for fault, cause in abi.FAULT_CAUSES.items():
        assert fault.name.removeprefix("BAD_").replace("_", " ") in cause.upper()
    assert f"#define MATCH_LENGTHS {', '.join(map(str, cues.MATCH_LENGTHS))}\n" in HEADER
    assert 2 * len(cues.MATCH_LENGTHS) + 2 == abi.MATCH_KINDS
    assert denoiser.DENOISED == abi.DENOISED
    assert cues.Cue._fields == tuple(name for name, _ in abi.Cue._fields_)


def test_the_two_tables_of_weight_formats_agree(tmp_path):
    expected = {}
    for name, format in FORMATS.items():
        expected[f"TRAITS[{name.upper()}].block_size"] = format.block_size
        expected[f"TRAITS[{name.upper()}].block_bytes"] = format.block_bytes
        expected[f"is_integer({name.upper()})"] = format.quantized
        assert format.block_size % GROUP == 0 and format.block_size.bit_count() == 1
    assert_in_c(tmp_path, expected)


def test_ctypes_sees_the_structures_that_the_compiler_sees(tmp_path):
    kinds = {abi.Size: 1, abi.Real: 2}
    expected = {}
    for name in re.findall(r"typedef struct \{.*?\} (\w+);", HEADER, re.DOTALL):
        struct = getattr(abi, name)
        expected[f"sizeof({name})"] = ctypes.sizeof(struct)
        for field, kind in struct._fields_:
            expected[f"offsetof({name}, {field})"] = getattr(struct, field).offset
            expected[f"_Generic(({name}){{0}}.{field}, int64_t: 1, double: 2, default: 0)"] = kinds.get(kind, 0)
    assert_in_c(tmp_path, expected)


def test_ctypes_knows_which_parameters_are_pointers():
    declared = {}
    for name, parameters in re.findall(r"API int64_t (\w+)\((.*?)\);", HEADER, re.DOTALL):
        declared[name] = ["*" in parameter for parameter in parameters.split(",")]
    assert declared == {name: [kind is not abi.Size for kind in kinds] for name, kinds in abi.FUNCTIONS.items()}
