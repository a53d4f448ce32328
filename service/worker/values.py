"""Arguments and outputs as plain data: nested lists, or a dtype, a shape and bytes."""

import math
import sys
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

import numpy as np

from kerndex.formats.arguments import MAX_RANK, BufferArg
from kerndex.formats.contract import Contract, Shape, check_shape
from kerndex.formats.dtypes import BY_ANY_NAME, DType
from kerndex.formats.errors import ArgumentMismatch, Error, LimitExceeded
from kerndex.formats.media import JSON
from kerndex.launch import arrays
from kerndex.launch.arrays import HostArray
from kerndex.service.wire import limit

# JSON has no numbers for these, so they travel as strings.
_SPECIAL = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_OVERFLOW = "a number does not fit f64"
_RAGGED = "its lists are ragged, or nest too deep"
_LONG = 1 << 16


def read_argument(contract: Contract, name: str, value: Any, kind: str) -> Any:
    """`value` is from a body of this `kind`. A name that the contract lacks is left for the binder to refuse."""
    try:
        if value is None or not (arg := contract.buffers.get(name)):
            return _with_specials([value], kind)[0] if isinstance(value, float | str) else value
        return _from_bytes(arg, value) if isinstance(value, dict) else _from_lists(arg.dtype, value, kind)
    except Error as error:
        error.within(name)
        raise


def restore_axes(contract: Contract, arguments: dict[str, Any], listed: Collection[str]) -> None:
    """Nested lists cannot show the axes after an empty one. Take those from the rest of the call, or else as 0."""
    short = {}
    known = {name: value for name, value in arguments.items() if type(value) is int}
    for name, array in arguments.items():
        if name in contract.buffers and isinstance(array, np.ndarray) and (axes := contract.buffers[name].shape):
            known |= {axis.name: extent for axis, extent in zip(axes, array.shape, strict=False) if axis.name}
            if name in listed and not array.size:
                short[name] = axes[array.ndim :]
    for name, axes in short.items():
        later = [axis.evaluate(known) if axis.names <= known.keys() else 0 for axis in axes]
        shape = check_shape([*arguments[name].shape, *later])
        arguments[name] = arrays.host_zeros(contract.buffers[name].dtype, shape)


def check_answer_size(outputs: list[HostArray], kind: str, limits: Mapping[str, int]) -> int:
    """Returns their bytes."""
    size = sum([array.nbytes for array in outputs])
    # Each element of JSON becomes a Python object first, and so does each empty list of an array without elements.
    elements = sum(math.prod(max(extent, 1) for extent in array.shape) for array in outputs) if kind == JSON else 0
    for name, amount, unit in (
        ("allocation", size, "bytes"),
        ("body", size, "bytes"),
        ("elements", elements, "elements"),
    ):
        if amount > limits[name]:
            raise LimitExceeded(f"the outputs take {amount} {unit}; {limit(name, limits[name])}")
    return size


def to_bytes(dtype: DType, array: HostArray) -> dict[str, Any]:
    return {"dtype": dtype.name, "shape": array.shape, "data": arrays.as_bytes(array)}


def to_lists(dtype: DType, array: HostArray) -> Any:
    if not dtype.is_float:
        return array.tolist()
    wide = array.astype(np.float64)
    if np.isfinite(wide).all():
        return wide.tolist()
    mixed = wide.astype(object)
    for text, number in _SPECIAL.items():
        mixed[np.isnan(wide) if text == "NaN" else wide == number] = text
    return mixed.tolist()


def _from_bytes(arg: BufferArg, value: dict[str, Any]) -> HostArray:
    name, data = str(value.get("dtype")), value.get("data")
    if not (dtype := BY_ANY_NAME.get(name)) or not isinstance(data, bytes | memoryview):
        raise ArgumentMismatch(
            'an array is nested lists or, in msgpack, {"dtype": "f32", "shape": [2], "data": <bytes>}'
        )
    shape = check_shape(value.get("shape"))
    if len(data) != (size := arrays.size_of(dtype, shape)):
        raise ArgumentMismatch(f"{dtype}{list(shape)} takes {size} bytes, but data has {len(data)}")
    if not size:
        return arrays.host_zeros(dtype, shape)
    array = np.frombuffer(data, arrays.numpy_dtype(dtype)).reshape(shape)
    # A long one that is misaligned is left for the launch to copy, into memory that is mapped already.
    is_usable = (array.flags.writeable or not arg.is_written) and (array.flags.aligned or size >= _LONG)
    return array if is_usable else array.copy()


def _with_specials(elements: list[Any], kind: str) -> list[Any]:
    if kind == JSON and (math.inf in elements or -math.inf in elements):
        raise ArgumentMismatch(_OVERFLOW)
    if str not in map(type, elements):
        return elements
    return [_SPECIAL.get(each, each) if isinstance(each, str) else each for each in elements]


def _flattened(value: Any) -> tuple[Shape, list[Any], set[type]]:
    """With the elements' types."""
    shape, flat = list[int](), [value]
    while (types := {*map(type, flat)}) == {list}:
        if len(lengths := {*map(len, flat)}) > 1 or len(shape) == MAX_RANK:
            raise ArgumentMismatch(_RAGGED)
        shape += lengths
        flat = flat[0] if len(flat) == 1 else [*chain.from_iterable(flat)]
    return (*shape,), flat, types


def _from_lists(dtype: DType, value: Any, kind: str) -> HostArray:
    shape, flat, types = _flattened(value)
    # Looking at each element is what takes the time, so that is done only where one is unusual.
    if has_words := str in types:
        types = {*map(type, flat := _with_specials(flat, kind))}
    allowed = {float, int} if dtype.is_float else {int} if dtype.is_integer else {bool}
    if not types <= allowed:
        odd = next(each for each in flat if type(each) not in allowed)
        raise ArgumentMismatch(_RAGGED if type(odd) is list else f"{odd!r:.40} is not {dtype}")
    try:
        exact = np.array(flat, np.float64 if dtype.is_float else arrays.numpy_dtype(dtype))
    except OverflowError:
        low, high = dtype.limits if dtype.is_integer else (-sys.float_info.max, sys.float_info.max)
        index = next(index for index, each in enumerate(flat) if not low <= each <= high)
        raise ArgumentMismatch(f"element {index} does not fit {dtype}") from None
    if kind == JSON and dtype.is_float and not has_words and np.isinf(exact).any():
        raise ArgumentMismatch(_OVERFLOW)
    with np.errstate(over="ignore", invalid="ignore"):
        array = exact.astype(arrays.numpy_dtype(dtype), copy=False)
    is_odd = dtype.is_float and not (is_finite := np.isfinite(array)).all()
    if is_odd and (lost := ~is_finite & (array.astype(np.float64) != exact) & ~np.isnan(exact)).any():
        raise ArgumentMismatch(f"{exact[lost][0]} does not fit {dtype}")
    return array.reshape(shape)
