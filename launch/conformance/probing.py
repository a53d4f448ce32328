"""In the gate's worker: one case of a primal, its slopes there, and a derivative held against them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from kerndex.formats.derivatives import Pairing
from kerndex.formats.trials import Range
from kerndex.formats.variant import Variant
from kerndex.launch.arrays import HostArray, numpy_dtype
from kerndex.launch.binder import Kernel
from kerndex.launch.conformance import data, differences
from kerndex.launch.conformance.cases import Case, case_shapes
from kerndex.launch.conformance.judging import element
from kerndex.launch.conformance.trial import Fault

_SINGLES = 8
"""The elements of an input that are moved alone, beside all of them together."""
_MARGIN = 4
_TELLING = 0.1
"""A comparison whose tolerance is a greater share of the slope than this shows nothing."""


class _Probe(NamedTuple):
    name: str
    direction: HostArray
    slope: differences.Slope
    single: int | None
    """The one element that moved."""


class Point:
    """Outputs are handled as one flat array of doubles."""

    def __init__(self, primal: Kernel, variant: Variant, case: Case, pairing: Pairing) -> None:
        """`variant` has the `inputs` to keep to."""
        self._case, self._primal, self._inputs, contract = case, primal, variant.inputs, primal.contract
        self._dtypes = {arg.name: numpy_dtype(arg.dtype) for arg in contract.args}
        self._given = {
            name: np.zeros(value, self._dtypes[name]) if isinstance(value, tuple) else value
            for name, value in data.arguments(variant, case).items()
        }
        self._shapes = case_shapes(contract, variant.inputs, case.sizes)
        self._outputs = [arg.name for arg in contract.outputs if arg.dtype.is_float]
        after = self._launch(primal, self._given)
        self._call = {
            **case.sizes,
            **self._given,
            **{arg.name: after[arg.name] for arg in contract.outputs if not arg.is_read},
        }
        self._middle = self._flat(after)
        self._pairing, self._is_reverse = pairing, pairing.derivative.kind == "vjp"
        with np.errstate(all="ignore"):
            self._probes = {name: [*self._probe(name)] for name in pairing.derivative.wrt if name in self._given}

    def check(self, derivative: Kernel) -> set[str]:
        """Returns the inputs for which the comparison was a telling one. Raises `Fault` if they disagree."""
        with np.errstate(all="ignore"):
            return {*(self._check_vjp if self._is_reverse else self._check_jvp)(derivative)}

    def _probe(self, name: str) -> Iterator[_Probe]:
        """A VJP gives one number for a direction, in which a wrong element could hide; so some move alone too."""
        x, epsilon = np.asarray(self._given[name], self._dtypes[name]).astype(np.float64), self._epsilon(name)
        ends = self._inputs.get(name, Range()).ends(self._call)
        whole = differences.direction(x, ends, differences.steps(epsilon)[0], self._case.seed)
        movable = np.flatnonzero(whole)
        if len(movable) > _SINGLES:
            inner = np.random.default_rng(self._case.seed).choice(movable[1:-1], _SINGLES - 2, replace=False)
            movable = np.array([movable[0], *sorted(inner), movable[-1]])
        for single in [*map(int, movable if self._is_reverse else ()), *[None] * (len(movable) > self._is_reverse)]:
            way = whole if single is None else np.where(np.arange(x.size).reshape(x.shape) == single, whole, 0)

            def moved(step: float, way: HostArray = way) -> HostArray:
                return self._flat(self._launch(self._primal, {**self._given, name: self._as(name, x + step * way)}))

            yield _Probe(name, way, differences.slope(moved, self._middle, epsilon), single)

    def _check_vjp(self, derivative: Kernel) -> Iterator[str]:
        # Weights that any type holds, and none for an output that has no value to begin with.
        drawn = np.random.default_rng(self._case.seed + 1).integers(8, 24, self._middle.shape) / 16
        signs = np.random.default_rng(self._case.seed + 2).choice([-1, 1], self._middle.shape)
        weights = np.where(is_defined := np.isfinite(self._middle), drawn * signs, 0)
        results = self._differentiate(derivative, self._split(weights))
        for name, probes in self._probes.items():
            found = results[name] if name in self._pairing.primal.buffers else results[name].sum()
            for _, way, slope, single in probes:
                terms, errors = ((weights * each)[is_defined] for each in slope)
                ours, size = float((found * way)[way != 0].sum()), math.hypot(*terms)
                allowed = _MARGIN * math.hypot(*errors) + (self._slack(name) * size or self._unseen(name, way))
                if not math.isfinite(allowed) or not (math.isfinite(ours) or is_defined.all()):
                    continue
                if not abs(ours - terms.sum()) <= allowed:
                    scale = 1 if single is None else way.flat[single]
                    place = f"bar_{name} times a random direction" if single is None else f"bar_{name}"
                    place = element(place, way, single) if single is not None and way.ndim else place
                    raise self._fault(place, ours / scale, terms.sum() / scale, allowed / abs(scale))
                yield from [name] * bool(allowed <= _TELLING * size or (not size and ours == 0 and is_defined.any()))

    def _check_jvp(self, derivative: Kernel) -> Iterator[str]:
        own = self._pairing.own.buffers
        needed = (theirs for name, theirs in self._pairing.seeds.items() if name in own and own[name].is_required)
        still = {name: np.zeros(self._shapes.get(name, ())) for name in (*self._probes, *needed)}
        for name, way, slope, _ in (probe for probes in self._probes.values() for probe in probes):
            results = self._differentiate(derivative, {**still, name: way})
            ours = self._flat({each: results.get(each, np.zeros(self._given[each].shape)) for each in self._outputs})
            is_known = np.isfinite(self._middle + slope.error + slope.value)
            # A slope near 0 may be a difference of large terms, so it gets the slack of a usual one.
            sizes = abs(slope.value) + (np.median(abs(slope.value[is_known])) if is_known.any() else 0)
            allowed = _MARGIN * slope.error + self._slack(name) * sizes + (slope.value == 0) * self._unseen(name, way)
            if len(wrong := np.flatnonzero(is_known & ~(abs(ours - slope.value) <= allowed))):
                for output, places in self._split(np.arange(len(ours))).items():
                    if places.size and (flat := wrong[0] - places.flat[0]) < places.size:
                        place = f"{element(f'dot_{output}', places, int(flat))}, for a tangent of {name},"
                        raise self._fault(place, *(each[wrong[0]] for each in (ours, slope.value, allowed)))
            is_flat = not slope.value[is_known].any() and not ours[is_known].any()
            yield from [name] * bool((is_known & (is_flat | (allowed <= _TELLING * abs(slope.value)))).any())

    def _differentiate(self, derivative: Kernel, seeds: Mapping[str, HostArray]) -> dict[str, HostArray]:
        """By the primal's names."""
        pairing = self._pairing
        given = pairing.arguments(self._call, {name: self._as(name, seed) for name, seed in seeds.items()})
        given |= {name: np.asarray(given[name]).item() for name in pairing.seeds if name in pairing.own.scalars}
        given |= {name: np.zeros(self._shapes[theirs], self._dtypes[theirs]) for name, theirs in pairing.blanks.items()}
        results = self._launch(derivative, given)
        return {theirs: results[name].astype(np.float64) for name, theirs in pairing.results.items()}

    def _launch(self, kernel: Kernel, given: Mapping[str, Any]) -> dict[str, Any]:
        copies = {
            arg.name: given[arg.name].copy() for arg in kernel.contract.outputs if given.get(arg.name) is not None
        }
        return kernel.contract.name_outputs(kernel(**{**given, **copies}))

    def _as(self, name: str, value: HostArray) -> Any:
        array = np.asarray(value).astype(self._dtypes[name])
        return array if name in self._primal.contract.buffers else array.item()

    def _flat(self, outputs: Mapping[str, HostArray]) -> HostArray:
        return np.concatenate([np.empty(0), *(outputs[name].astype(np.float64).reshape(-1) for name in self._outputs)])

    def _split(self, flat: HostArray) -> dict[str, HostArray]:
        parts = np.split(flat, np.cumsum([self._given[name].size for name in self._outputs]))
        return {name: part.reshape(self._given[name].shape) for name, part in zip(self._outputs, parts, strict=False)}

    def _epsilon(self, name: str) -> float:
        return max(float(ml_dtypes.finfo(self._dtypes[each]).eps) for each in (name, *self._outputs))  # type: ignore[no-untyped-call]

    def _slack(self, name: str) -> float:
        """The share by which a right derivative may differ, through its own rounding and approximations."""
        return max(math.sqrt(self._epsilon(name)), 1e-6)

    def _unseen(self, name: str, way: HostArray) -> float:
        """The slope that rounding may hide where an output does not move at all, as 1 + erf(x) does far below 0."""
        return self._slack(name) * float(abs(way).max(initial=0))

    def _fault(self, place: str, ours: float, theirs: float, allowed: float) -> Fault:
        given = f"finite differences of {self._primal.name} give {theirs:.7g} (to within {allowed:.2g})"
        return Fault("derivative", f"{place} is {ours:.7g}, but {given}")
