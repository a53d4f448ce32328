"""Architecture names: which are valid, which is the more portable, and where each runs."""

import re
from typing import NamedTuple

from kerndex.formats.errors import InvalidArtifact, suggest

ANY = "any"
X86_LEVELS = ("x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4")
CPU_ARCHES = (*X86_LEVELS, "aarch64")
CUDA_FORMATS = ("cuda_ptx", "cuda_cubin")
LAUNCHED_FORMATS = ("cpu_object", *CUDA_FORMATS)

_RELEASE = re.compile(r"([0-9]{1,2})\.([0-9]{1,2})")
_SM = re.compile(r"sm_([1-9][0-9]?)([0-9])([af]?)")


class Sm(NamedTuple):
    major: int
    minor: int
    suffix: str


def parse_sm(arch: str) -> Sm:
    if not (match := _SM.fullmatch(arch)):
        raise InvalidArtifact(f"arch {arch!r:.40} is not a GPU architecture such as sm_80, sm_90a or sm_100f")
    return Sm(int(match[1]), int(match[2]), match[3])


class Release(NamedTuple):
    """Of CUDA or of PTX."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


def parse_release(text: str) -> Release:
    if not (match := _RELEASE.fullmatch(text)):
        raise InvalidArtifact(f"{text!r:.40} is not a version such as 12.4")
    return Release(int(match[1]), int(match[2]))


def check_arch(format: str, arch: str) -> None:
    if format in CUDA_FORMATS:
        parse_sm(arch)
    elif format == "cpu_object":
        if arch not in CPU_ARCHES:
            raise InvalidArtifact(f"arch {arch!r:.40} is not a CPU architecture; {suggest(arch, CPU_ARCHES)}")
    elif not re.fullmatch(r"[A-Za-z0-9._-]{1,64}", arch):
        raise InvalidArtifact(f"arch {arch!r:.80} must be 1 to 64 ASCII letters, digits, '.', '_' or '-'")


def cpu_family(arch: str) -> str:
    return X86_LEVELS[0] if arch in X86_LEVELS else arch


def portability(format: str, arch: str) -> tuple[int, int, str]:
    """Sorts the variants of one key, from the one that runs on the most devices."""
    if format in CUDA_FORMATS:
        sm = parse_sm(arch)
        return ("", "f", "a").index(sm.suffix), 10 * sm.major + sm.minor, ""
    if format == "cpu_object":
        return (X86_LEVELS.index(arch), 0, "") if arch in X86_LEVELS else (0, 1, "")
    return arch != ANY, 0, arch


def closeness(format: str, arch: str) -> tuple[int, int]:
    """Among variants that all run on a device, the greatest is the one made most nearly for it."""
    first, second, _ = portability(format, arch)
    return (second, first) if format in CUDA_FORMATS else (first, second)


def misfit(format: str, arch: str, device: str) -> str | None:
    """Why code for `arch` cannot run on a device whose own architecture is `device`; None if it can."""
    if format not in LAUNCHED_FORMATS:
        return None if arch in (ANY, device) else f"is for {arch}"
    if format not in CUDA_FORMATS:
        if cpu_family(arch) == cpu_family(device) and closeness(format, arch) <= closeness(format, device):
            return None
        return f"needs an {arch} processor"
    code, gpu = parse_sm(arch), parse_sm(device)
    oldest = f"{code.major}.{code.minor}"
    if code.suffix == "a":
        return None if code[:2] == gpu[:2] else f"runs only on compute capability {oldest}"
    if code.suffix == "f" or format == "cuda_cubin":
        fits = code.major == gpu.major and code.minor <= gpu.minor
        return None if fits else f"runs only on compute capability {code.major}.x, from {oldest}"
    return None if code[:2] <= gpu[:2] else f"needs compute capability {oldest} or newer"
