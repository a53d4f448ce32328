"""The arguments of a case."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from kerndex.formats.arguments import BufferArg
from kerndex.formats.dtypes import DType
from kerndex.formats.trials import Range
from kerndex.formats.variant import Variant
from kerndex.launch.arrays import HostArray, numpy_dtype
from kerndex.launch.conformance.cases import Case, case_shapes

_PERIOD = 1_000_003
"""Longer data repeats. A prime, so that no index that is wrong by a round number finds the right value."""
_SMALL_INTEGERS = (-100, 100)


def arguments(variant: Variant, case: Case) -> dict[str, Any]:
    """Scalars, and arrays for the buffers that are read. The other buffers have their shape, as a tuple."""
    contract, generator = variant.contract, np.random.default_rng(case.seed)
    values, shapes = dict[str, Any](case.sizes), case_shapes(contract, variant.inputs, case.sizes)
    # Scalars come first, since a buffer's range may depend on one.
    for arg in sorted(contract.args, key=lambda arg: isinstance(arg, BufferArg)):
        if arg.name in values or arg.name in case.omitted:
            continue
        ends = variant.inputs.get(arg.name, Range()).ends(values)
        if not isinstance(arg, BufferArg):
            # An integer that the contract does not explain may count turns, so it is small unless `inputs` says.
            ends = _SMALL_INTEGERS if arg.dtype.is_integer and ends == (None, None) else ends
            values[arg.name] = generator.choice(_draw(arg.dtype, 8, ends, case.is_special, generator)).item()
        elif arg.is_read:
            count = math.prod(shapes[arg.name])
            drawn = _draw(arg.dtype, min(count, _PERIOD), ends, case.is_special, generator)
            values[arg.name] = np.resize(drawn, count).reshape(shapes[arg.name])
        else:
            values[arg.name] = shapes[arg.name]
    if case.in_place and contract.buffers[case.in_place[1]].is_read:
        values[case.in_place[1]] = values[case.in_place[0]]
    return {arg.name: values[arg.name] for arg in contract.args if arg.name in values}


def _draw(
    dtype: DType, count: int, ends: tuple[Any, Any], is_special: bool, generator: np.random.Generator
) -> HostArray:
    if dtype.name == "bool":
        low, high = (
            usual if end is None else min(max(int(end), 0), 1) for usual, end in zip((0, 1), ends, strict=True)
        )
        return generator.integers(low, high, count, endpoint=True).astype(bool)
    drawn, special = (_integers if dtype.is_integer else _floats)(dtype, count, ends, is_special, generator)
    if is_special:
        chosen = generator.random(count) < 0.5
        drawn[chosen] = generator.choice(special, int(chosen.sum()))
    return drawn


def _integers(
    dtype: DType, count: int, ends: tuple[Any, Any], is_special: bool, generator: np.random.Generator
) -> tuple[HostArray, HostArray]:
    least, most = dtype.limits
    low, high = (
        min(max(usual if end is None else end, least), most) for usual, end in zip(dtype.limits, ends, strict=True)
    )
    high, kind = max(low, high), numpy_dtype(dtype)
    special = [value for value in (low, low + 1, -1, 0, 1, high - 1, high) if low <= value <= high]
    return generator.integers(low, high, count, kind, endpoint=True), np.array(special, kind)


def _floats(
    dtype: DType, count: int, ends: tuple[Any, Any], is_special: bool, generator: np.random.Generator
) -> tuple[HostArray, HostArray]:
    kind, (low, high) = numpy_dtype(dtype), ends
    facts = ml_dtypes.finfo(kind)  # type: ignore[no-untyped-call]
    largest, tiny, tiniest = map(float, (facts.max, facts.smallest_normal, facts.smallest_subnormal))
    if low is not None and high is not None:
        shares = generator.random(count)
        is_wide = 0 < 1000 * low < high  # Then every order of magnitude gets its share.
        drawn = low ** (1 - shares) * high**shares if is_wide else low * (1 - shares) + high * shares
    else:
        drawn = generator.standard_normal(count) * 2.0 ** generator.integers(-2, 3, count)
        if is_special:
            reach = math.log2(largest) - 4 if generator.random() < 0.5 else min(6, math.log2(largest) - 4)
            drawn = generator.uniform(-2, 2, count) * 2.0 ** generator.uniform(-reach, reach, count)
        drawn = low + abs(drawn) if low is not None else high - abs(drawn) if high is not None else drawn
    special = [sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 2.0, 2.5, tiniest, tiny, largest)]
    special += [math.inf, -math.inf, math.nan] if ends == (None, None) else [end for end in ends if end is not None]

    def within(values: Any) -> HostArray:
        if ends == (None, None):
            return np.asarray(values).astype(kind)
        # The ends are rounded inwards, so that a value stays within them as the kernel's own type.
        wide = np.clip(
            values, -largest if low is None else max(low, -largest), largest if high is None else min(high, largest)
        )
        rounded: HostArray = wide.astype(kind)
        for end, towards, is_past in ((low, largest, np.less), (high, -largest, np.greater)):
            if end is not None:
                past = is_past(rounded.astype(np.float64), end)
                rounded[past] = np.nextafter(rounded[past], np.array(towards, kind))
        return rounded

    with np.errstate(all="ignore"):
        return within(drawn), within(np.array(special))
