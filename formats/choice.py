"""Which variant a device should run. The device is described, so no rule here needs one to test."""

from collections.abc import Iterable
from typing import NamedTuple

from kerndex.formats.architectures import closeness, misfit
from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.variant import Variant


class Device(NamedTuple):
    name: str
    arch: str
    formats: tuple[str, ...]
    """Those that it launches, the preferred one first."""
    units: int = 1
    features: frozenset[str] = frozenset()
    subgroup: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})"


def rank(
    artifacts: Iterable[KernelCallArtifact], device: Device
) -> tuple[list[KernelCallArtifact], dict[KernelCallArtifact, str]]:
    """The artifacts that fit, the best first; and the reason against each of the others."""
    fitting, rejected = [], {}
    for artifact in artifacts:
        if artifact.format not in device.formats:
            rejected[artifact] = "is for another backend"
        elif reason := _objection(artifact.variant, device):
            rejected[artifact] = reason
        else:
            fitting.append(artifact)
    fitting.sort(key=lambda a: (-device.formats.index(a.format), closeness(a.format, a.arch)), reverse=True)
    return fitting, rejected


def _objection(variant: Variant, device: Device) -> str | None:
    if reason := misfit(variant.key.format, variant.arch, device.arch):
        return reason
    if lacking := set(variant.features) - device.features:
        return f"needs the feature {', '.join(sorted(lacking))}"
    if lacking := set(variant.subgroup) - device.subgroup:
        return f"needs the subgroup operation {', '.join(sorted(lacking))}"
    return None
