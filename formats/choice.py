"""Which variant a device should run. The device is described, so no rule here needs one to test."""

from collections.abc import Iterable, Mapping, Sequence

from kerndex.formats.architectures import closeness, misfit
from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.devices import Device
from kerndex.formats.errors import Unavailable
from kerndex.formats.keys import PIPELINE
from kerndex.formats.variant import Variant


def rank(
    artifacts: Iterable[KernelCallArtifact], device: Device
) -> tuple[list[KernelCallArtifact], dict[KernelCallArtifact, str]]:
    """The artifacts that fit, the best first; and the reason against each of the others."""
    fitting, rejected = [], {}
    for artifact in artifacts:
        if artifact.format == PIPELINE:
            return [artifact], {}  # Its version has nothing else. Whether it runs is for its stages to say.
        if artifact.format not in device.formats:
            rejected[artifact] = "is for another backend"
        elif reason := misfit(artifact.format, artifact.arch, device.arch) or _lack(artifact.variant, device):
            rejected[artifact] = reason
        else:
            fitting.append(artifact)
    fitting.sort(key=lambda a: (-device.formats.index(a.format), closeness(a.format, a.arch)), reverse=True)
    return fitting, rejected


def none_fits(
    artifacts: Sequence[KernelCallArtifact], device: Device, rejected: Mapping[KernelCallArtifact, str]
) -> Unavailable:
    reasons = "; ".join(f"{each.format} {each.arch} {rejected[each]}" for each in artifacts)
    return Unavailable(f"{artifacts[0].key.name}: no variant runs on {device}: {reasons}")


def _lack(variant: Variant, device: Device) -> str | None:
    if variant.ptx_version and device.newest_ptx and variant.ptx_version > device.newest_ptx:
        return f"is PTX {variant.ptx_version}, but the driver reads up to {device.newest_ptx}"
    # A driver runs the cubins of every toolkit of its own major version.
    if variant.cuda_version and device.driver and variant.cuda_version.major > device.driver.major:
        return f"was built by CUDA {variant.cuda_version}, but the driver is for {device.driver}"
    for kind, needed, present in (
        ("the dtype", variant.dtypes, device.dtypes),
        ("the feature", variant.features, device.features),
        ("the subgroup operation", variant.subgroup, device.subgroup),
    ):
        if lacking := [name for name in needed if name not in present]:
            return f"needs {kind} {', '.join(lacking)}"
    return None
