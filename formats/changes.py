"""How two builds of a kernel differ. A release gate, a push, a reload and a signature all go by this."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, repeat, zip_longest
from typing import Any, Literal, NamedTuple

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.keys import PIPELINE

Kind = Literal["added", "removed", "contract", "payload", "notes"]

_NOTES = frozenset({"doc", "checked", "signatures", "reference", "inputs", "derivatives"})
"""The fields that no launch depends on."""
_BUILD = frozenset({"sha256", "size", "entry", "ptx_version", "cuda_version"})
"""Those that a rebuild may change. All others, known or not, are the contract."""
SHARED = ("args", "bounds", "where", "in_place", "derivative")
"""The part of the contract that all of a kernel's variants have in common."""


class Change(NamedTuple):
    kind: Kind
    kernel: str
    format: str
    arch: str
    fields: dict[str, tuple[Any, Any]]
    """Those of the record that differ, each before and after."""

    def breaks(self, rebuilt: bool = False) -> bool:
        """Whether it needed a new version. With `rebuilt`, a new payload under the same contract does not."""
        return self.kind == "contract" or (self.kind == "payload" and not rebuilt)

    def __str__(self) -> str:
        shown = [_spell(name, *pair) for name, pair in self.fields.items() if name not in ("size", "fingerprint")]
        return f"{self.kernel} {self.format} {self.arch}{': ' * bool(shown)}{'; '.join(shown)}"


def terms(record: Mapping[str, Any]) -> dict[str, Any]:
    """Contract and build: all that decides what a launch does."""
    return {name: value for name, value in record.items() if name not in _NOTES}


def is_same_build(one: KernelCallArtifact, other: KernelCallArtifact) -> bool:
    return one.sha256 == other.sha256 and terms(one.record) == terms(other.record)


def compare_all(old: Iterator[list[KernelCallArtifact]], new: Iterator[list[KernelCallArtifact]]) -> Iterator[Change]:
    """For the kernels of two registries, each in order."""
    merged = heapq.merge(zip(old, repeat("old")), zip(new, repeat("new")), key=lambda pair: pair[0][0].key[:2])
    for _, pairs in groupby(merged, key=lambda pair: pair[0][0].key[:2]):
        states = {side: kernel for kernel, side in pairs}
        yield from compare(states.get("old", []), states.get("new", []))


def compare(old: Sequence[KernelCallArtifact], new: Sequence[KernelCallArtifact]) -> Iterator[Change]:
    """For two states of one kernel, either of which may be empty."""
    before = {(each.format, each.arch): each for each in old}
    for artifact in new:
        counterpart = before.pop((artifact.format, artifact.arch), None)
        kind: Kind
        if not counterpart:
            fields = _differences(old[0].record, artifact.record, SHARED) if old else {}
            if old and (old[0].format == PIPELINE) != (artifact.format == PIPELINE):
                fields["format"] = old[0].format, artifact.format
            kind = "contract" if fields else "added"
        elif counterpart.record == artifact.record:
            continue
        else:
            fields = _differences(counterpart.record, artifact.record, [*{**counterpart.record, **artifact.record}])
            kind = "contract" if fields.keys() - _NOTES - _BUILD else "payload" if fields.keys() - _NOTES else "notes"
        yield Change(kind, artifact.key.name, artifact.format, artifact.arch, fields)
    yield from (Change("removed", each.key.name, each.format, each.arch, {}) for each in before.values())


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], names: Sequence[str]) -> dict[str, tuple[Any, Any]]:
    return {name: (old.get(name), new.get(name)) for name in names if old.get(name) != new.get(name)}


def _spell(name: str, old: Any, new: Any) -> str:
    if name == "doc":
        return "doc changed"
    if name == "signatures":
        before, after = (
            ", ".join(f"{key:.12}" for key in each) if type(each) is dict else "nobody" for each in (old, new)
        )
        return f"signed by {before} -> {after}"
    if name == "sha256":
        return f"sha256 {old!s:.12} -> {new!s:.12}"
    if name == "stages" and type(old) is type(new) is list:
        number, (old, new) = next((i, pair) for i, pair in enumerate(zip_longest(old, new), 1) if pair[0] != pair[1])
        name = f"stage {number}"
    if name == "args" and type(old) is type(new) is list and len(old) == len(new):
        pairs = [pair for pair in zip(old, new, strict=True) if pair[0] != pair[1]]
        old, new = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return f"{name} {old!s:.200} -> {new!s:.200}"
