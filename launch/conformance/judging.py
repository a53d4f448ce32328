"""Compares arrays, and says where they first differ."""

import numpy as np

from kerndex.formats.dtypes import DType
from kerndex.formats.trials import Reference
from kerndex.launch.arrays import HostArray

_CHUNK = 1 << 18


def as_words(array: HostArray) -> HostArray:
    return array.reshape(-1).view(f"u{array.itemsize}")


def element(name: str, array: HostArray, flat: int) -> str:
    return f"{name}[{', '.join(map(str, np.unravel_index(flat, array.shape)))}]"


def mismatch(name: str, dtype: DType, actual: HostArray, expected: HostArray, within: Reference) -> str | None:
    """Integers must be equal. A float may be `ulp` floats away or `atol` apart; NaN matches only NaN."""
    ours, theirs = as_words(actual), as_words(expected)
    first, wrong = None, 0
    for start in range(0, len(ours), _CHUNK):
        differing = start + np.flatnonzero(ours[start : start + _CHUNK] != theirs[start : start + _CHUNK])
        if dtype.is_float and len(differing):
            differing = differing[~_are_close(actual.reshape(-1)[differing], expected.reshape(-1)[differing], within)]
        first, wrong = int(differing[0]) if first is None and len(differing) else first, wrong + len(differing)
    if first is None:
        return None
    one, other = (array.reshape(-1)[first : first + 1] for array in (actual, expected))
    shown = [ours[first], theirs[first]] if dtype.name == "bool" else [one[0], other[0]]
    apart = ""
    if dtype.is_float and np.isfinite(one.astype(np.float64) + other.astype(np.float64))[0]:
        apart = f", {int(_distance(one, other)[0]):,} ulp away (allowed: {within.ulp} ulp, or {within.atol:g})"
    others = f"; {wrong:,} of {len(ours):,} elements are wrong" * (wrong > 1)
    return f"{element(name, actual, first)} is {shown[0]!s}, but the reference gives {shown[1]!s}{apart}{others}"


def _are_close(one: HostArray, other: HostArray, within: Reference) -> HostArray:
    with np.errstate(all="ignore"):
        wide, wanted = one.astype(np.float64), other.astype(np.float64)
        near = (_distance(one, other) <= within.ulp) | (abs(wide - wanted) <= within.atol)
        return np.where(np.isnan(wide) | np.isnan(wanted), np.isnan(wide) & np.isnan(wanted), near)


def _distance(one: HostArray, other: HostArray) -> HostArray:
    """How many floats apart they are. The two zeros are one."""
    sign = np.uint64(1 << 8 * one.itemsize - 1)
    words = (as_words(array).astype(np.uint64) for array in (one, other))
    first, second = (np.where(each & sign, sign - (each ^ sign), sign + each) for each in words)
    distance: HostArray = np.maximum(first, second) - np.minimum(first, second)
    return distance
