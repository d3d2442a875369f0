"""The C on its own: `checks/` for each instruction set, compiler and sanitiser, and the interface as ctypes sees it."""

import ctypes
import functools
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from enum import EnumMeta
from pathlib import Path

import pytest
from diffusion_lfm.engine.backends.native import abi
from diffusion_lfm.engine.backends.native.build import FLAGS, FOLDER, SOURCES, library_command
from diffusion_lfm.engine.model import cues, denoiser, memory
from diffusion_lfm.engine.model.batch import MASK, ROOT
from diffusion_lfm.engine.model.weight_formats import FORMATS, GROUP

pytestmark = [pytest.mark.outside, pytest.mark.cpu]

CHECKS = sorted(Path(__file__).with_name("checks").glob("*.c"))
NAMES = re.findall(r'\{"(\w+)", check_\w+\}', (CHECKS[0].parent / "main.c").read_text())
# The tests of the backend run the fully optimised build. These must compile quickly.
STRICT = (*FLAGS, "-O1", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror", f"-I{FOLDER}")
GCC, ARM_GCC, ZIG = ("gcc",), ("aarch64-linux-gnu-gcc",), (sys.executable, "-m", "ziglang", "cc")
MINGW_GCC = "x86_64-w64-mingw32-gcc"
WINE_PATH = os.pathsep.join([*os.get_exec_path(), "/usr/lib/wine"])  # Debian's wine64 is not on the PATH
NATIVE = "-mcpu=native" if platform.machine().lower() in ("arm64", "aarch64") else "-march=native"
AVX2, AVX512 = ("avx2", "fma", "f16c"), ("avx2", "fma", "f16c", "avx512f", "avx512bw")
X86 = {"avx2": AVX2, "avx2-vnni": (*AVX2, "avxvnni"), "avx512": AVX512, "avx512-vnni": (*AVX512, "avx512vnni")}


def execute(*command, **options):
    missing = "ziglang" in command and not importlib.util.find_spec("ziglang")
    if missing or not shutil.which(command[0]):
        pytest.skip(f"{'ziglang' if missing else command[0]} is not installed")
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == 0, f"{result.stdout[-500:]}{result.stderr[:4000]}"
    return result.stdout


def run_checks(*command, **options):
    """Run a program of all checks. Returns the name of the instruction set that they ran on."""
    instruction_set, *passed = execute(*command, **options).split()
    assert passed == NAMES and {"products", "forests", "pool"} <= set(passed)
    return instruction_set


def check(folder, compiler, *flags, checks=CHECKS, runner=()):
    execute(*compiler, *STRICT, *flags, "-pthread", *SOURCES, *checks, "-o", folder / "checks", "-lm")
    return run_checks(*runner, folder / "checks")


def compile_each(folder, sources, *command):
    """Return an object file for each source."""
    folder.mkdir(exist_ok=True)
    objects = [folder / f"{Path(source).stem}.o" for source in sources]
    for source, file in zip(sources, objects, strict=True):
        execute(*command, "-c", source, "-o", file)
    return objects


@pytest.fixture(scope="module")
def compiled_checks(tmp_path_factory):
    """The checks know only the public headers, so one compilation serves all instruction sets of a compiler."""
    return functools.cache(lambda compiler: compile_each(tmp_path_factory.mktemp("checks"), CHECKS, *compiler, *STRICT))


def skip_unless_this_cpu_has(features):
    macros = execute(*GCC, NATIVE, "-E", "-dM", "-x", "c", FOLDER / "engine.h").split()
    if lacking := [feature for feature in features if f"__{feature.upper()}__" not in macros]:
        pytest.skip(f"this CPU or its compiler lacks {', '.join(lacking)}")


@pytest.mark.parametrize("name", X86)
def test_x86(tmp_path, compiled_checks, name):
    skip_unless_this_cpu_has(X86[name])
    flags = ["-march=x86-64", *(f"-m{feature}" for feature in X86[name])]
    assert check(tmp_path, GCC, *flags, checks=compiled_checks(GCC)) == name.split("-")[0]


def test_portable(tmp_path, compiled_checks):
    assert check(tmp_path, GCC, "-DPORTABLE", checks=compiled_checks(GCC)) == "portable"


@pytest.mark.parametrize(("architecture", "cpu"), [("armv8-a", "cortex-a53"), ("armv8.2-a+dotprod", "neoverse-n1")])
def test_neon_emulated(tmp_path, compiled_checks, architecture, cpu):
    runner = "qemu-aarch64", "-cpu", cpu
    flags = [f"-march={architecture}", "-static"]
    assert check(tmp_path, ARM_GCC, *flags, checks=compiled_checks(ARM_GCC), runner=runner) == "neon"


def test_clang(tmp_path, compiled_checks):
    check(tmp_path, ZIG, NATIVE, checks=compiled_checks(GCC))


def test_addresses_and_undefined_behaviour(tmp_path):
    check(tmp_path, GCC, NATIVE, "-Og", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")


@pytest.mark.parametrize(("target", "cpu"), [("aarch64-macos", "apple_m1"), ("x86_64-macos", "haswell")])
def test_the_library_links_for_macos(tmp_path, target, cpu):
    execute(*library_command((*ZIG, *STRICT, "-target", target, f"-mcpu={cpu}"), tmp_path / "engine", "darwin"))
    assert all(name.encode() in (tmp_path / "engine").read_bytes() for name in abi.FUNCTIONS)


@pytest.fixture
def windows_library(tmp_path):
    """The engine as a DLL, compiled by ziglang, as on Windows.

    MinGW links it, since ziglang would first take over a minute to build MinGW's runtime.
    """
    objects = compile_each(
        tmp_path / "engine", SOURCES, *ZIG, *STRICT, "-target", "x86_64-windows-gnu", "-mcpu=haswell"
    )
    assert all(file.read_bytes().startswith(b"\x64\x86") for file in objects)  # COFF, for x86-64
    execute(MINGW_GCC, "-shared", *objects, "-o", tmp_path / "engine.dll", "-Wl,--exclude-all-symbols", "-lucrt")
    return tmp_path / "engine.dll"


def test_windows_emulated(tmp_path, windows_library):
    tables = execute(MINGW_GCC.replace("gcc", "objdump"), "-p", windows_library)
    exports = re.findall(r"^\t\[ *\d+\] (\w+)$", tables, re.MULTILINE)
    assert sorted(exports) == sorted(["instruction_set", *abi.FUNCTIONS])

    skip_unless_this_cpu_has(AVX2)
    wine, server = (shutil.which(name, path=WINE_PATH) for name in ("wine64", "wineserver"))
    if not (wine and server):
        pytest.skip("wine64 is not installed")
    program = tmp_path / "checks.exe"
    execute(MINGW_GCC, *STRICT, *CHECKS, windows_library, "-o", program, "-static", "-pthread")
    # The overrides keep Wine from offering to download .NET and a browser.
    settings = {"WINEPREFIX": str(tmp_path / "wine"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml="}
    try:
        assert run_checks(wine, program, env=os.environ | settings) == "avx2"
    finally:
        subprocess.run([server, "--kill"], env=os.environ | settings, check=False)
        shutil.rmtree(tmp_path / "wine", ignore_errors=True)  # it takes 700 MB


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
