"""Finds cc and nvcc, and spells out their command lines."""

import os
import platform
import re
import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import NamedTuple

from kerndex.formats.architectures import cpu_family, misfit
from kerndex.formats.errors import InvalidArtifact, Unavailable

INCLUDE = Path(__file__).parent / "include"
HOST_FAMILY = platform.machine().replace("x86_64", "x86-64")
HOST_LEVELS = ["x86-64", "x86-64-v3", "x86-64-v4"] if HOST_FAMILY == "x86-64" else [HOST_FAMILY]
"""Those of this machine's family that differ in the width of their vectors."""
DEFAULT_ARCHES = {"cpu_object": HOST_FAMILY, "cuda_ptx": "sm_75"}
"""The most portable that the compilers offer. A cubin has no default: none is portable."""

CXX_SUFFIXES = (".cc", ".cpp", ".cxx", ".c++", ".C")
CPU_SUFFIXES = (".c", ".s", ".S", *CXX_SUFFIXES)

_LEVEL_FLAGS = {
    "x86-64-v4": ("-mavx512", "-mamx"),
    "x86-64-v3": ("-mavx", "-mfma", "-mbmi", "-mf16c", "-mlzcnt", "-mmovbe"),
    "x86-64-v2": ("-msse3", "-mssse3", "-msse4", "-mpopcnt"),
}
_HIDING = re.compile(r"-s|-Wl,(-[sS]|--strip-\w+)|-g(?!en|cc).*|-fdebug-types-section|-lineinfo|--generate-line-info")
"""Flags that would strip debug information, lessen it or move it elsewhere."""


class Command(NamedTuple):
    """A compiler's command line, but for the names of its outputs."""

    folder: Path
    """Where it runs."""
    source: str
    words: tuple[str, ...]


def find_nvcc() -> str | None:
    folders = [
        os.environ.get("PATH", ""),
        os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"),
        os.path.join(sysconfig.get_path("purelib"), "nvidia/cu13/bin"),
    ]
    return shutil.which(os.environ.get("NVCC") or "nvcc", path=os.pathsep.join(folders))


def cuda_command(folder: Path, source: str, format: str, arch: str, flags: tuple[str, ...]) -> Command:
    if not (nvcc := find_nvcc()):
        raise Unavailable(
            f"{source} needs nvcc, which was not found. Install the CUDA toolkit or kerndex's nvcc extra, "
            "or leave CUDA out with --format cpu_object"
        )
    if unsafe := set(source) & set('$`"\\'):
        raise InvalidArtifact(f"nvcc passes file names through a shell, so {source} must not contain {min(unsafe)}")
    kind = "-ptx" if format == "cuda_ptx" else "-cubin"
    return Command(folder, source, (os.path.abspath(nvcc), kind, f"-arch={arch}", *flags, _operand(source)))


def cpu_command(folder: Path, source: str, arch: str, flags: tuple[str, ...], is_cxx: bool) -> Command:
    """Compile a source, or take a relocatable object, and link it into a library that needs no compiler."""
    for flag in flags:
        if flag.startswith(("-march=", "-mcpu=")):
            raise InvalidArtifact(f"flags: {flag} would contradict the recorded architecture; set arch instead")
        level = next((level for level, prefixes in _LEVEL_FLAGS.items() if flag.startswith(prefixes)), None)
        if level and misfit("cpu_object", level, arch):
            raise InvalidArtifact(f'flags: {flag} uses instructions that {arch} lacks; set arch = "{level}"')
    words = [
        *cpu_compiler(cpu_family(arch), is_cxx),
        *("-O3", "-fPIC", "-shared", f"-march={'armv8-a' if arch == 'aarch64' else arch}", f"-I{INCLUDE}"),
        # A kernel's calls to its own functions stay in it, even where libc has the same name.
        "-Wl,-Bsymbolic",
        "-Wl,--no-undefined",
    ]
    runtime = ["-lstdc++"] * any(flag.endswith(CXX_SUFFIXES) for flag in flags)
    # Libraries among the flags must follow the code that uses them.
    return Command(folder, source, (*words, _operand(source), *flags, *runtime, "-lm"))


def describing(command: Command) -> Command:
    """The same with full debug information, which holds the prototypes. What it makes is read, and never stored."""
    words = [word for word in command.words if not _HIDING.fullmatch(word)]
    if words[1] in ("-ptx", "-cubin"):
        return command._replace(words=(words[0], "-ptx", *words[2:], "-G", "-w"))
    # Optimised as before, since intrinsics that need constants may not compile otherwise.
    whole_classes = ["-fstandalone-debug"] * ("clang" in os.path.basename(os.path.realpath(words[0])))
    return command._replace(words=(*words, "-g", *whole_classes, "-fno-lto", "-w"))


def without_arch(command: Command) -> Command:
    """Equal for commands that differ only in the architecture, or in making PTX or a cubin."""
    return command._replace(words=tuple(w for w in command.words if not re.fullmatch("-ptx|-cubin|-m?arch=.*", w)))


def cpu_compiler(family: str, is_cxx: bool) -> list[str]:
    if family == HOST_FAMILY:
        name, *options = shlex.split(os.environ.get("CXX" if is_cxx else "CC", "")) or ["c++" if is_cxx else "cc"]
    else:
        name, options = f"{family.replace('-', '_')}-linux-gnu-{'g++' if is_cxx else 'gcc'}", []
    if not (path := shutil.which(name)):
        raise Unavailable(f"building for {family} needs {name}, which was not found")
    return [os.path.abspath(path), *options]


def _operand(path: str) -> str:
    """A file's name must not be taken for an option, or for a file of options."""
    return f"./{path}" if path.startswith(("-", "@")) else path
