"""The order of variants in a registry, and what may stand side by side there."""

from typing import TYPE_CHECKING

from kerndex.formats.architectures import portability
from kerndex.formats.changes import SHARED
from kerndex.formats.errors import Corrupt, DuplicateArtifact, InvalidArtifact
from kerndex.formats.keys import Key

if TYPE_CHECKING:
    from kerndex.formats.variant import Variant


def order(variant: "Variant") -> tuple[Key, tuple[int, int, str]]:
    """Variants are written in this order, so that the one they came in leaves no trace in the file."""
    return variant.key, portability(variant.key.format, variant.arch)


def check_neighbours(earlier: "Variant", later: "Variant") -> None:
    if order(earlier) > order(later):
        raise Corrupt(f"{later} is out of order, after {earlier}")
    if (earlier.key, earlier.arch) == (later.key, later.arch):
        raise DuplicateArtifact(f"{later} is given twice")
    if earlier.key[:2] == later.key[:2] and bool(earlier.stages) != bool(later.stages):
        raise DuplicateArtifact(f"{later.key.name} is both a kernel and a pipeline")
    if earlier.key[:2] == later.key[:2]:
        one, other = earlier.to_data(), later.to_data()
        if differing := [name for name in SHARED if one.get(name) != other.get(name)]:
            raise InvalidArtifact(f"{earlier} and {later} share a version, but differ in {', '.join(differing)}")
