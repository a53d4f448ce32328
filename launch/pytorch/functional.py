"""A kernel as a function of tensors: it changes none of them, and the contract tells its outputs' shapes."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from kerndex.formats.arguments import BufferArg, ScalarArg
from kerndex.formats.contract import Contract, Shape
from kerndex.formats.errors import ArgumentMismatch, Error, Unavailable, about
from kerndex.formats.variant import Variant
from kerndex.launch.binder import Kernel
from kerndex.launch.local import LocalSession
from kerndex.registry.source import Source


class Sizes(NamedTuple):
    shapes: dict[str, Shape]
    integers: dict[str, int]


class Functional:
    def __init__(self, source: Source, variant: Variant) -> None:
        self.source, self.name = source, variant.key.name
        # An operator always returns the same outputs, so none is optional.
        args = (
            arg._replace(optional=False) if arg in variant.contract.outputs else arg for arg in variant.contract.args
        )
        contract = self.contract = Contract({"args": [*map(str, args)]})
        if not contract.outputs:
            raise ArgumentMismatch(f"{self.name} writes no buffer, so as an operator it would have no result")
        self.params = _parameters(contract)
        self.names = [arg.name for arg in self.params]
        self.floats = [i for i, arg in enumerate(self.params) if isinstance(arg, ScalarArg) and arg.dtype.is_float]
        self._buffers = [(i, arg) for i, arg in enumerate(self.params) if isinstance(arg, BufferArg)]
        self._integers = [(i, arg.name) for i, arg in enumerate(self.params) if arg.name in contract.dimensions]
        is_told = any(arg.is_required for _, arg in self._buffers)
        self.device_name = None if is_told else "device" + "_" * ("device" in self.names)
        """Where a call may have no tensor to tell its device by, that is one more value, the last."""
        self._dtypes = {name: getattr(torch, arg.dtype.long_name) for name, arg in contract.buffers.items()}
        self._made = [arg for arg in contract.buffers.values() if arg.is_written or arg.fill is not None]
        self._kernels: dict[Any, Kernel] = {}
        self._remembered = lru_cache(1024)(self._resolve)

    def sizes(self, values: Sequence[Any]) -> Sizes:
        shapes = [None if (tensor := values[i]) is None else tensor.shape for i, _ in self._buffers]
        key = (*shapes, *[values[i] for i, _ in self._integers])
        try:
            return self._remembered(key)
        except TypeError:  # While a graph is traced, sizes are symbols, which have no hash.
            return self._resolve(key)

    def outputs(self, values: Sequence[Any]) -> Any:
        """Without their contents, for tracing."""
        shapes, device = self.sizes(values).shapes, self._device(values)
        made = [
            torch.empty(shapes[arg.name], dtype=self._dtypes[arg.name], device=device) for arg in self.contract.outputs
        ]
        return made[0] if len(made) == 1 else (*made,)

    def run(self, *values: Any) -> Any:
        shapes, device = self.sizes(values).shapes, self._device(values)
        kernel, given = self._kernels.get(device) or self._load(device), dict(zip(self.names, values, strict=False))
        for position, arg in self._buffers:
            if (tensor := values[position]) is None:
                continue
            if (
                arg.is_written
                or not tensor.is_contiguous()
                or tensor.data_ptr() % kernel.variant.align.get(arg.name, 1)
            ):
                given[arg.name] = tensor.clone(memory_format=torch.contiguous_format) if arg.is_read else None
        for position in self.floats:
            if isinstance(values[position], torch.Tensor):
                given[self.names[position]] = self._number(self.names[position], values[position])
        for arg in self._made:
            if given.get(arg.name) is None:
                made = given[arg.name] = torch.empty(shapes[arg.name], dtype=self._dtypes[arg.name], device=device)
                if arg.fill is not None:
                    made.fill_(arg.fill)
        return kernel(**given)

    def converted(self, position: int, value: Any) -> Any:
        """A value of an unusual type, by the rules of a launch."""
        arg = self.params[position]
        with about(self.name):
            if isinstance(arg, BufferArg):
                raise ArgumentMismatch(f"{arg.name} is a {type(value).__name__}, but must be a tensor")
            return arg.dtype.convert(arg.name, value)

    def zeros(self, name: str, shapes: Mapping[str, Shape], device: Any) -> Any:
        return torch.zeros(shapes[name], dtype=self._dtypes[name], device=device)

    def _resolve(self, key: tuple[Any, ...]) -> Sizes:
        given = {arg.name: (*shape,) for (_, arg), shape in zip(self._buffers, key, strict=False) if shape is not None}
        numbers = zip(self._integers, key[len(self._buffers) :], strict=True)
        integers = {name: value for (_, name), value in numbers if value is not None}
        try:
            return Sizes(self.contract.resolve_shapes(given, integers), integers)
        except Error as error:
            error.within(self.name)
            raise

    def _device(self, values: Sequence[Any]) -> Any:
        device = values[-1] if self.device_name else None
        for position, arg in self._buffers:
            if (tensor := values[position]) is None:
                continue
            if device is None:
                device = tensor.device
            elif tensor.device != device:
                raise ArgumentMismatch(f"{self.name}: {arg.name} is on {tensor.device}, but the call is on {device}")
        return torch.device("cpu") if device is None else device

    def _load(self, device: Any) -> Kernel:
        if device.type not in ("cpu", "cuda"):
            raise Unavailable(f"{self.name}: there is no backend for tensors on {device}")
        kernel = self._kernels[device] = LocalSession(self.source, str(device).removesuffix(":0")).kernel(self.name)
        return kernel

    def _number(self, name: str, tensor: Any) -> Any:
        if tensor.numel() != 1:
            raise ArgumentMismatch(f"{self.name}: {name} is a scalar, but has the shape {tuple(tensor.shape)}")
        return tensor.item()


def _parameters(contract: Contract) -> list[BufferArg | ScalarArg]:
    """The inputs; then those that have a default; then the outputs that must be given for their shape."""
    inputs = [arg for arg in contract.args if isinstance(arg, ScalarArg) or (arg.is_read and arg.fill is None)]
    defaults = [arg for arg in contract.buffers.values() if arg.fill is not None]
    told = {
        *contract.scalars,
        *(axis.name for arg in contract.buffers.values() if arg.is_read for axis in arg.shape or ()),
    }
    written = (arg for arg in contract.outputs if not arg.is_read)
    return [
        *inputs,
        *defaults,
        *(arg for arg in written if arg.is_open or any(axis.names - told for axis in arg.shape or ())),
    ]
