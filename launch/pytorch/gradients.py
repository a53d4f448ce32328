"""Autograd for an operator: each pass calls the operator of a VJP or a JVP."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from kerndex.formats.derivatives import Pairing, choose_derivative
from kerndex.launch.pytorch.functional import Functional

Operator = Callable[..., Any]


class Paired(NamedTuple):
    pairing: Pairing
    call: Operator
    device_name: str | None


class Gradients:
    """A call's *row* is its values, and then the outputs that are no copy of an input."""

    def __init__(self, functional: Functional, derivatives: Sequence[Paired]) -> None:
        self._functional, self._derivatives = functional, {each.pairing.derivative: each for each in derivatives}
        contract, shared = functional.contract, {name for each in derivatives for name in each.pairing.shared}
        self._outputs = [arg.name for arg in contract.outputs]
        self._width = len(functional.names) + bool(functional.device_name)
        # An output that is among the values only lends its shape.
        self._inputs = {
            name: i
            for i, name in enumerate(functional.names)
            if name not in contract.buffers or contract.buffers[name].is_read
        }
        places = {name: self._width + i for i, name in enumerate(self._outputs)} | self._inputs
        self._shared = [(name, place) for name, place in places.items() if name in shared]
        self._choose = cache(self._choose_anew)

    def functions(self, launch: Operator) -> tuple[Operator, Operator]:
        """Two ways to call `launch` under autograd. The second takes longer, and is the form that torch.func needs."""

        def forward(context: Any, *values: Any) -> Any:
            self._remember(context, values, result := launch(*values))
            return result

        passes = {"backward": self._backward, "jvp": self._forward}
        forms = {"forward": forward}, {"forward": launch, "setup_context": self._remember}
        name = self._functional.name.replace(".", "_")
        plain, transformable = (
            type(name, (torch.autograd.Function,), {key: staticmethod(each) for key, each in (form | passes).items()})
            for form in forms
        )
        transformable.generate_vmap_rule = True  # type: ignore[attr-defined]
        return plain.apply, transformable.apply  # type: ignore[attr-defined]

    def _remember(self, context: Any, values: Sequence[Any], result: Any) -> None:
        row = (*values, result) if len(self._outputs) == 1 else (*values, *result)
        names, tensors, others, scalars = [], [], {}, {}
        for name, place in self._shared:
            if isinstance(value := row[place], torch.Tensor):
                names.append(name)
                tensors.append(value)
            elif value is not None:
                others[name] = value
        for place in self._functional.floats:
            if isinstance(value := row[place], torch.Tensor):
                scalars[self._functional.names[place]] = value.shape, value.dtype, value.device
        context.kept = self._functional.sizes(values), row[-1].device, names, others, scalars
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)
        context.set_materialize_grads(False)

    def _backward(self, context: Any, *cotangents: Any) -> tuple[Any, ...]:
        wanted, paired = self._choose("vjp", context.needs_input_grad)
        found = self._apply(context, paired, dict(zip(self._outputs, cotangents, strict=True))) if paired else {}
        gradients, scalars = [None] * self._width, context.kept[-1]
        for name in wanted:
            if name in scalars:
                shape, dtype, device = scalars[name]
                found[name] = found[name].sum().to(device, dtype).reshape(shape)
            gradients[self._inputs[name]] = found[name]
        return (*gradients,)

    def _forward(self, context: Any, *tangents: Any) -> Any:
        wanted, paired = self._choose("jvp", (*(each is not None for each in tangents),))
        found = self._apply(context, paired, {name: tangents[self._inputs[name]] for name in wanted}) if paired else {}
        for name in (name for name in self._outputs if name not in found):
            zeros = self._functional.zeros(name, context.kept[0].shapes, context.kept[1])
            found[name] = zeros if zeros.is_floating_point() else None
        return found[self._outputs[0]] if len(self._outputs) == 1 else (*map(found.get, self._outputs),)

    def _choose_anew(self, kind: str, needs: tuple[bool, ...]) -> tuple[list[str], Paired | None]:
        if not (wanted := [name for name, place in self._inputs.items() if needs[place]]):
            return [], None
        return wanted, self._derivatives[choose_derivative(self._functional.name, self._derivatives, kind, wanted)]

    def _apply(self, context: Any, paired: Paired, seeds: Mapping[str, Any]) -> dict[str, Any]:
        """The results, by the primal's names."""
        (pairing, call, device_name), zeros = paired, self._functional.zeros
        (shapes, integers), device, names, others, _ = context.kept
        given = pairing.arguments({**integers, **others, **dict(zip(names, context.saved_tensors, strict=True))}, seeds)
        for name, theirs in pairing.seeds.items():
            if given[name] is None:
                given[name] = (
                    0.0 if name in pairing.own.scalars else zeros(theirs, shapes, device) if theirs in shapes else None
                )
        for name, theirs in pairing.blanks.items():
            given[name] = zeros(theirs, shapes, device)
        if device_name:
            given[device_name] = device
        results = pairing.own.name_outputs(call(**given))
        return {theirs: results[name] for name, theirs in pairing.results.items()}
