"""What the gate tests for one kernel, and against what. Working that out runs nothing."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from kerndex.formats.artifact import FetchedArtifact, KernelCallArtifact
from kerndex.formats.choice import rank
from kerndex.formats.derivatives import Pairing
from kerndex.formats.devices import Device
from kerndex.formats.errors import InvalidArtifact, NotFound, Unavailable
from kerndex.formats.keys import PIPELINE
from kerndex.formats.signing import terms_digest
from kerndex.formats.trials import Range, parse_inputs
from kerndex.formats.variant import Variant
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
    primal: Artifacts = []  # noqa: RUF012
    """Of a derivative, likewise."""
    primal_lack: str = ""

    def digests(self, variant: Artifacts) -> dict[str, str]:
        """Of all that a verdict on this variant rests on."""
        return {str(each): _digest(each) for each in (*variant, *self.reference, *self.primal)}


def subject_of(source: Source, kernel: Artifacts, device: Device, cpu: Device) -> Subject:
    if not (derivative := kernel[0].variant.derivative):
        return _subject(source, kernel, device, cpu)
    try:
        primal = source.artifacts(derivative.primal)
        pairing = Pairing(derivative, primal[0].contract, kernel[0].contract)
        theirs = primal[0].record.get("inputs", {})
        paired = {name: theirs.get(own, {}) for name, own in (pairing.seeds | pairing.results).items()}
        shapes = {name: {"shape": each["shape"]} for name, each in paired.items() if "shape" in each}
        # Each of the two is tried only where both are meant to work.
        ours = {name: each for name, each in kernel[0].record.get("inputs", {}).items() if name in pairing.shared}
        kernel = [with_inputs(each, {**theirs, **shapes}, is_default=True) for each in kernel]
        first, *stages = (_most_portable(source, each, cpu) for each in (primal, *source.parts(primal)))
        first = with_inputs(first, ours, is_default=False)
        if lack := unsized(first.variant):
            raise Unavailable(lack)
    except (NotFound, Unavailable, InvalidArtifact) as error:
        return _subject(source, kernel, device, cpu)._replace(primal_lack=f"its primal cannot run here: {error}")
    return _subject(source, kernel, device, cpu)._replace(primal=[first, *stages])


def unsized(variant: Variant) -> str | None:
    """Why no case can be made for it."""
    for name, arg in variant.contract.buffers.items():
        if arg.is_open and variant.inputs.get(name, Range()).shape is None:
            return f"the contract does not say how large {name} is: give it a shape in `inputs`"
    return None


def with_inputs(artifact: KernelCallArtifact, others: Mapping[str, Any], is_default: bool) -> KernelCallArtifact:
    """With those of another kernel's `inputs` that have a meaning for this one."""
    inputs = dict(artifact.record.get("inputs", {}))
    for name, other in others.items():
        merged = {**other, **inputs.get(name, {})} if is_default else {**inputs.get(name, {}), **other}
        for choice in (merged, {key: value for key, value in merged.items() if key != "shape"}):
            with suppress(InvalidArtifact):
                parse_inputs({"inputs": {name: choice}}, artifact.contract)
                inputs[name] = choice
                break
    return FetchedArtifact({**artifact.record, "inputs": inputs}, lambda _: artifact.payload)


def _subject(source: Source, kernel: Artifacts, device: Device, cpu: Device) -> Subject:
    try:
        source.choose(kernel, device)
        stages = [rank(part, device)[0][0] for part in source.parts(kernel)]
    except (NotFound, Unavailable) as error:
        return Subject(kernel, [], [], str(error).removeprefix(f"{kernel[0].key.name}: "))
    fitting = rank(kernel, device)[0]
    variants = [[each, *stages] for each in kernel if each in fitting]
    named = (declared := variants[0][0].variant.reference) and declared.kernel
    if kernel[0].format == PIPELINE and not declared and not kernel[0].variant.derivative:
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
