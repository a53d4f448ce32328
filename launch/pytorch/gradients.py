"""Autograd for an operator: each pass calls the operator of a VJP or a JVP."""

from collections.abc import Callable, Mapping, Sequence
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
    def __init__(self, functional: Functional, derivatives: Sequence[Paired]) -> None:
        self._functional, self._derivatives = functional, {each.pairing.derivative: each for each in derivatives}
        self._outputs = [arg.name for arg in functional.contract.outputs]
        self._shared = {name for each in derivatives for name in each.pairing.shared}
        self._after = [arg.name for arg in functional.contract.outputs if not arg.is_read]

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
        functional, outputs = self._functional, self._by_name(result, self._outputs)
        context.sizes, context.device = functional.sizes(values), outputs[self._outputs[0]].device
        call = dict(zip(functional.names, values, strict=False)) | {name: outputs[name] for name in self._after}
        tensors = {name: each for name, each in call.items() if isinstance(each, torch.Tensor)}
        context.scalars = {
            name: (each.shape, each.dtype, each.device)
            for name, each in tensors.items()
            if name in functional.contract.scalars
        }
        context.others = {name: each for name, each in call.items() if name not in tensors and each is not None}
        context.saved = [name for name in tensors if name in self._shared]
        context.save_for_backward(*map(tensors.get, context.saved))
        context.save_for_forward(*map(tensors.get, context.saved))
        context.set_materialize_grads(False)

    def _backward(self, context: Any, *cotangents: Any) -> tuple[Any, ...]:
        names = self._functional.names
        wanted = [name for name, is_needed in zip(names, context.needs_input_grad, strict=False) if is_needed]
        wanted = [name for name in wanted if name not in self._after]  # Those only lend their shape.
        found = self._apply(context, "vjp", wanted, dict(zip(self._outputs, cotangents, strict=True))) if wanted else {}
        for name in found.keys() & context.scalars.keys():
            shape, dtype, device = context.scalars[name]
            found[name] = found[name].sum().to(device, dtype).reshape(shape)
        gradients = [found[name] if name in wanted else None for name in names]
        return (*gradients, *[None] * bool(self._functional.device_name))

    def _forward(self, context: Any, *tangents: Any) -> Any:
        functional = self._functional
        given = zip(functional.names, tangents, strict=False)
        seeds = {name: tangent for name, tangent in given if tangent is not None and name not in self._after}
        found = self._apply(context, "jvp", [*seeds], seeds) if seeds else {}
        for name in (name for name in self._outputs if name not in found):
            zeros = functional.zeros(name, context.sizes.shapes, context.device)
            found[name] = zeros if zeros.is_floating_point() else None
        return found[self._outputs[0]] if len(self._outputs) == 1 else (*map(found.get, self._outputs),)

    def _apply(self, context: Any, kind: str, wrt: list[str], seeds: Mapping[str, Any]) -> dict[str, Any]:
        """The results, by the primal's names."""
        functional, (shapes, integers) = self._functional, context.sizes
        pairing, call, device_name = self._derivatives[choose_derivative(functional.name, self._derivatives, kind, wrt)]

        def seed(name: str, theirs: str) -> Any:
            if seeds.get(theirs) is not None:
                return seeds[theirs]
            if name in pairing.own.scalars:
                return 0.0
            return functional.zeros(theirs, shapes, context.device) if theirs in shapes else None

        saved = {**integers, **context.others, **dict(zip(context.saved, context.saved_tensors, strict=True))}
        given = pairing.arguments(saved, {theirs: seed(name, theirs) for name, theirs in pairing.seeds.items()})
        given |= {name: functional.zeros(theirs, shapes, context.device) for name, theirs in pairing.blanks.items()}
        given |= {device_name: context.device} if device_name else {}
        results = self._by_name(call(**given), [arg.name for arg in pairing.own.outputs])
        return {theirs: results[name] for name, theirs in pairing.results.items()}

    @staticmethod
    def _by_name(result: Any, names: Sequence[str]) -> dict[str, Any]:
        return dict(zip(names, [result] if len(names) == 1 else result, strict=True))
