"""A device, described by what decides which variants it runs."""

from typing import NamedTuple

from kerndex.formats.architectures import CPU_ARCHES, Release, parse_release, parse_sm
from kerndex.formats.dtypes import DTYPES
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact

# What a kernel may require of a GPU, and the compute capability that brought each.
CUDA_FEATURES = {"tensor_cores": 70, "async_copy": 80, "clusters": 90, "tma": 90}
CUDA_SUBGROUP = {"vote": 30, "ballot": 30, "shuffle": 30, "match": 70, "reduce": 80}
_CUDA_DTYPES = dict.fromkeys(DTYPES, 0) | {"f16": 53, "bf16": 80, "f8e4m3": 89, "f8e5m2": 89}

# What each level of the x86-64 psABI adds, as /proc/cpuinfo spells it.
_X86_LEVELS = {
    "x86-64": {"cmov", "cx8", "fpu", "fxsr", "mmx", "sse", "sse2"},
    "x86-64-v2": {"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"},
    "x86-64-v3": {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"},
    "x86-64-v4": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
}
_AARCH64 = frozenset({"fp", "asimd"})


class Device(NamedTuple):
    name: str
    arch: str
    formats: tuple[str, ...]
    """Those that it launches, the preferred one first."""
    units: int = 1
    dtypes: frozenset[str] = frozenset(DTYPES)
    """Those that it computes in. A CPU's compiler makes up for any that the hardware lacks."""
    features: frozenset[str] = frozenset()
    subgroup: frozenset[str] = frozenset()
    driver: Release | None = None
    """The version of CUDA that a GPU's driver is for."""

    @classmethod
    def of(cls, arch: str, driver: str | None = None) -> "Device":
        """Any device of this architecture. Without `driver`, such as "12.4", a GPU's is taken to be new enough."""
        if arch in CPU_ARCHES:
            if driver is not None:
                raise ArgumentMismatch(f"driver is for a GPU, and {arch} is a CPU")
            levels = [*_X86_LEVELS.values()][: CPU_ARCHES.index(arch) + 1]
            return cls(
                "CPU", arch, ("cpu_object",), features=frozenset().union(*levels) if arch in _X86_LEVELS else _AARCH64
            )
        try:
            sm = parse_sm(str(arch))
        except InvalidArtifact:
            raise ArgumentMismatch(
                f"{arch!r:.40} is not a device: give a GPU such as sm_86, or one of {', '.join(CPU_ARCHES)}"
            ) from None
        try:
            return describe_gpu(
                "GPU", 10 * sm.major + sm.minor, 1, None if driver is None else parse_release(str(driver))
            )
        except InvalidArtifact:
            raise ArgumentMismatch(
                f"driver is {driver!r:.40}, but must be the CUDA version that nvidia-smi shows, such as 12.4"
            ) from None

    @property
    def newest_ptx(self) -> Release | None:
        """No driver call tells. Since CUDA 11.0, which read 7.0, PTX has counted along and never run ahead."""
        if not self.driver or not 11 <= self.driver.major <= 13:
            return None
        major, minor = self.driver
        return Release(major - 4, minor - (major == 12 and minor >= 6))

    def __str__(self) -> str:
        return f"{self.name} ({self.arch}{f', CUDA {self.driver}' if self.driver else ''})"


def describe_gpu(name: str, capability: int, units: int, driver: Release | None) -> Device:
    dtypes, features, subgroup = (
        frozenset(name for name, since in table.items() if capability >= since)
        for table in (_CUDA_DTYPES, CUDA_FEATURES, CUDA_SUBGROUP)
    )
    return Device(name, f"sm_{capability}", ("cuda_cubin", "cuda_ptx"), units, dtypes, features, subgroup, driver)


def describe_cpu(cpuinfo: str, machine: str, units: int) -> Device:
    first = cpuinfo.partition("\n\n")[0]
    facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first.splitlines())}
    features = frozenset(facts.get("flags", facts.get("Features", "")).split())
    arch = machine.replace("x86_64", "x86-64")
    for level, needed in [*_X86_LEVELS.items()][1:]:
        if not needed <= features:
            break
        arch = level
    return Device(facts.get("model name", "CPU"), arch, ("cpu_object",), units, features=features)
