"""What the gate tests for one kernel, and against what. Working that out runs nothing."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.choice import rank
from kerndex.formats.devices import Device
from kerndex.formats.errors import NotFound, Unavailable
from kerndex.formats.keys import PIPELINE
from kerndex.formats.signing import terms_digest
from kerndex.registry.source import Source

Artifacts = list[KernelCallArtifact]


class Subject(NamedTuple):
    kernel: Artifacts
    variants: list[Artifacts]
    """Those that the device can run, each followed by what it would run for a pipeline's stages."""
    reference: Artifacts
    """Likewise. Empty if there is none."""
    lack: str = ""
    """Why there is no variant, or else no reference."""

    def digests(self, variant: Artifacts) -> dict[str, str]:
        """Of all that a verdict on this variant rests on."""
        return {str(each): _digest(each) for each in (*variant, *self.reference)}


def subject_of(source: Source, kernel: Artifacts, device: Device, cpu: Device) -> Subject:
    try:
        source.choose(kernel, device)
        stages = [rank(part, device)[0][0] for part in source.parts(kernel)]
    except (NotFound, Unavailable) as error:
        return Subject(kernel, [], [], str(error).removeprefix(f"{kernel[0].key.name}: "))
    fitting = rank(kernel, device)[0]
    variants = [[each, *stages] for each in kernel if each in fitting]
    named = (declared := variants[0][0].variant.reference) and declared.kernel
    if kernel[0].format == PIPELINE and not declared:
        return Subject(kernel, variants, [], "a pipeline needs a `reference`, if only for its tolerance")
    try:
        judge = source.artifacts(*named) if named else kernel
        reference = [_most_portable(source, each, cpu) for each in (judge, *source.parts(judge))]
    except (NotFound, Unavailable) as error:
        return Subject(kernel, variants, [], f"it has no reference that runs here: {error}")
    if reference[0].contract.args != kernel[0].contract.args:
        return Subject(kernel, variants, [], f"its reference, {reference[0].key.name}, has other args")
    return Subject(kernel, variants, reference)


def _most_portable(source: Source, kernel: Sequence[KernelCallArtifact], cpu: Device) -> KernelCallArtifact:
    source.choose(kernel, cpu)
    return kernel[0] if kernel[0].format == PIPELINE else rank(kernel, cpu)[0][-1]


def _digest(artifact: KernelCallArtifact) -> str:
    facts = [terms_digest(artifact), artifact.record.get("reference"), artifact.record.get("inputs")]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
