"""Registers a kernel with PyTorch's dispatcher, and makes the function that it is called through."""

import hashlib
import re
import threading
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from kerndex.formats.arguments import BufferArg, ScalarArg
from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.derivatives import Pairing
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, about
from kerndex.formats.signing import terms_digest
from kerndex.launch.binder import miscalled
from kerndex.launch.pytorch.functional import Functional
from kerndex.launch.pytorch.gradients import Gradients, Operator, Paired
from kerndex.registry.source import Source

_MOST_ORDERS = 8
_KINDS = {
    "Tensor": (torch.Tensor,),
    "SymInt": (int, torch.SymInt),
    "bool": (bool,),
    "float": (float, int, torch.Tensor, torch.SymFloat, torch.SymInt),
}
"""What the dispatcher may be given for each type of a schema. Anything else it would cast without a word."""

_library = torch.library.Library("kerndex", "FRAGMENT")
_lock = threading.RLock()


class _Registered(NamedTuple):
    name: str
    functional: Functional
    call: Operator


_registered: dict[str, _Registered] = {}


def operator(source: Source, kernel: list[KernelCallArtifact]) -> Operator:
    with _lock:
        return _register(source, kernel, _MOST_ORDERS).call


def _register(source: Source, kernel: list[KernelCallArtifact], orders: int) -> _Registered:
    """With its derivatives at once, since a backward pass may first be met while a graph is traced."""
    variant, derivatives = kernel[0].variant, []
    if not orders:
        raise InvalidArtifact(f"{variant.key.name}: its derivatives have derivatives more than {_MOST_ORDERS} deep")
    for other in source.derivatives(kernel):
        if (link := other[0].variant.derivative) in variant.derivatives:
            with about(link.kernel):
                pairing = Pairing(link, variant.contract, other[0].contract)
            derivatives.append((pairing, _register(source, other, orders - 1)))
    # The name stands for the code, so that no cache of torch.compile's takes one registry's kernel for another's.
    builds = (terms_digest(each) for part in (kernel, *source.parts(kernel)) for each in part)
    digest = hashlib.sha256(" ".join([*builds, *(each.name for _, each in derivatives)]).encode()).hexdigest()
    name = re.sub(r"\W|^(?=[0-9])", "_", f"{variant.key.name}_{digest[:16]}")
    if name not in _registered:
        functional = Functional(source, variant)
        paired = [Paired(pairing, each.call, each.functional.device_name) for pairing, each in derivatives]
        _registered[name] = _Registered(name, functional, _function(name, functional, Gradients(functional, paired)))
    _registered[name].functional.source = source
    return _registered[name]


def _schema_type(arg: BufferArg | ScalarArg, real: str) -> str:
    if isinstance(arg, BufferArg):
        return "Tensor"
    return "SymInt" if arg.dtype.is_integer else "bool" if arg.dtype.name == "bool" else real


def _define(name: str, functional: Functional, gradients: Gradients, real: str) -> tuple[Operator, ...]:
    """`real` is the floating-point scalars' type. Returns the operator, and the ways in: eager, in torch.func."""
    kinds = (_schema_type(arg, real) for arg in functional.params)
    # The underscore keeps a name from being one of the schema's own words.
    params = [
        *(f"{kind}? {each}_" for kind, each in zip(kinds, functional.names, strict=True)),
        *["Device? device"] * bool(functional.device_name),
    ]
    results = ", ".join(["Tensor"] * len(functional.contract.outputs))
    _library.define(f"{name}({', '.join(params)}) -> ({results})", tags=[torch.Tag.pt2_compliant_tag])
    overload = getattr(torch.ops.kerndex, name).default

    def launch(*values: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return overload(*values)

    recorded, transformable = gradients.functions(launch)

    def with_autograd(*values: Any) -> Any:
        # Not register_autograd, under which forward mode would drop the tangents without a word.
        if forward_ad._current_level >= 0 or (torch.is_grad_enabled() and torch._C._any_requires_grad(*values)):
            return recorded(*values)
        return launch(*values)

    def dispatched(*values: Any) -> Any:
        # A traced graph enters forward mode without telling Python, so only its tensors can tell.
        tensors = (each for each in values if isinstance(each, torch.Tensor))
        has_tangents = any(torch._unpack_dual(each, 0)[1] is not None for each in tensors)
        return (recorded if has_tangents else with_autograd)(*values)

    _library.impl(name, functional.run, "CompositeExplicitAutograd")
    _library.impl(name, dispatched, "Autograd")
    torch.library.register_fake(overload, lambda *values: functional.outputs(values), lib=_library)
    return overload, with_autograd, transformable


def _function(name: str, functional: Functional, gradients: Gradients) -> Operator:
    """torch.compile traces the function that this returns, so that is plain Python."""
    floats, title, takes_device = (*functional.floats,), functional.name, bool(functional.device_name)
    names = (*functional.names, *filter(None, [functional.device_name]))
    usual = [(*_KINDS[_schema_type(arg, "float")], type(None)) for arg in functional.params]
    plain = _define(name, functional, gradients, "float")
    # A scalar that is to get a gradient is a tensor, which takes another schema.
    with_tensors = _define(f"{name}_tensors", functional, gradients, "Tensor") if floats else plain

    def refuse(given: int, unknown: list[str]) -> None:
        with about(title):
            if unknown and unknown[0] in functional.contract.buffers and unknown[0] not in names:
                raise ArgumentMismatch(f"{unknown[0]} is an output, which an operator returns and does not take")
            raise miscalled(names, given, unknown)

    def call(*args: Any, **kwargs: Any) -> Any:
        values = [*args, *[kwargs.pop(each, None) for each in names[len(args) :]]]
        if kwargs or len(values) > len(names):
            refuse(len(args), [*kwargs])
        for position, kinds in enumerate(usual):
            if not isinstance(values[position], kinds):
                values[position] = functional.converted(position, values[position])
        if takes_device and values[-1] is not None:
            values[-1] = torch.empty(0, device=values[-1]).device  # "cuda" becomes the current one.
        has_tensors = False
        for position in floats:
            has_tensors = has_tensors or isinstance(values[position], torch.Tensor)
        if has_tensors:
            for position in floats:
                if values[position] is not None and not isinstance(values[position], torch.Tensor):
                    values[position] = torch.scalar_tensor(values[position], dtype=torch.float64, device="cpu")
        chosen = with_tensors if has_tensors else plain
        if torch.compiler.is_compiling():
            return chosen[0](*values)
        # Eagerly, the dispatcher's turn for autograd would only lead back to Python.
        return chosen[2 if torch._C._are_functorch_transforms_active() else 1](*values)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"{title}({', '.join(names)}) -> {', '.join(arg.name for arg in functional.contract.outputs)}"
    vars(call).update(name=title, overload=plain[0])
    return call
