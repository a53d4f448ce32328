"""What makes one kernel another's derivative, and how the arguments of the two go together."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from kerndex.formats.arguments import BufferArg, ScalarArg
from kerndex.formats.contract import Contract
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, NotFound, about, suggest
from kerndex.formats.fields import expect, field, strings
from kerndex.formats.keys import parse_versioned

PREFIXES = {"vjp": "bar_", "jvp": "dot_"}
"""By kind: what stands before a name to make that of its cotangent, or of its tangent."""


class Derivative(NamedTuple):
    kernel: str
    kind: str
    primal: str
    wrt: tuple[str, ...]

    def to_data(self, other: str) -> dict[str, Any]:
        """Each of the two records names only the `other` kernel: "primal" or "kernel"."""
        return {"kind": self.kind, other: getattr(self, other), "wrt": [*self.wrt]}


def parse_derivative(given: object, **known: str) -> Derivative:
    data = {**expect(given, dict), **known}
    kind, wrt = field(data, "kind", str), strings(data, "wrt")
    if kind not in PREFIXES:
        raise InvalidArtifact(f"unknown kind {kind!r:.40}; {suggest(kind, PREFIXES)}")
    kernel, primal = ("{}.v{}".format(*parse_versioned(field(data, name, str))) for name in ("kernel", "primal"))
    if not wrt or len({*wrt}) != len(wrt):
        raise InvalidArtifact("wrt must name at least one of the primal's inputs, and none twice")
    if kernel == primal:
        raise InvalidArtifact("a kernel cannot be its own primal")
    return Derivative(kernel, kind, primal, (*sorted(wrt),))


def choose_derivative(primal: str, known: Iterable[Derivative], kind: str, wrt: Collection[str] | None) -> Derivative:
    """The one that does the least beyond `wrt`; without `wrt`, the one that does the most. Of equals, the latest."""
    if kind not in PREFIXES:
        raise ArgumentMismatch(f"unknown kind {kind!r:.40}; {suggest(kind, PREFIXES)}")
    of_kind = sorted((each for each in known if each.kind == kind), key=lambda each: parse_versioned(each.kernel))
    if fitting := [each for each in reversed(of_kind) if {*(wrt or ())} <= {*each.wrt}]:
        return (max if wrt is None else min)(fitting, key=lambda each: len(each.wrt))
    wanted = f" with respect to {', '.join(sorted(wrt))}" if wrt else ""
    others = "; ".join(f"{each.kernel} is for {', '.join(each.wrt)}" for each in of_kind)
    raise NotFound(f"{primal} has no {kind}{wanted}{': ' * bool(others)}{others}")


class Pairing:
    """Tells where each argument of a derivative comes from. The constructor refuses one that has no source."""

    def __init__(self, derivative: Derivative, primal: Contract, own: Contract) -> None:
        self.derivative, self.primal, self.own = derivative, primal, own
        self._theirs = {arg.name: arg for arg in primal.args}
        inputs = [arg.name for arg in primal.args if isinstance(arg, ScalarArg) or arg.is_read]
        varying = [name for name in inputs if self._theirs[name].dtype.is_float]
        outputs = [arg.name for arg in primal.outputs if arg.dtype.is_float]
        for name in (name for name in derivative.wrt if name not in varying):
            cause = f"{name:.80} is not a floating-point input of {derivative.primal}"
            raise InvalidArtifact(f"wrt: {cause}; {suggest(name, varying)}")
        is_reverse, prefix = derivative.kind == "vjp", PREFIXES[derivative.kind]
        seeded, found = (outputs, derivative.wrt) if is_reverse else (derivative.wrt, outputs)
        ours = {arg.name: arg for arg in own.args if arg.name not in self._theirs}

        self.seeds = {prefix + name: name for name in seeded if prefix + name in ours}
        self._elements: dict[str, int] = {}
        """The seeds that are one element of a buffer's."""
        for name in (name for name in seeded if name in primal.buffers and prefix + name not in ours):
            length = primal.buffers[name].fixed_length or 0
            parts = {f"{prefix}{name}_{index}": index for index in range(min(length, len(ours)))}
            if len(parts) == length and parts.keys() <= own.scalars.keys() & ours.keys():
                self._elements |= parts
                self.seeds |= dict.fromkeys(parts, name)
        self.results = {prefix + name: name for name in found if prefix + name in ours}
        """These two map its own names to the primal's. The primal's `inout` buffer may be in both."""
        self.shared = [arg.name for arg in own.args if arg.name in self._theirs or arg.name in primal.dimensions]
        """It gets these as the primal's call had them: an input as it was before, an output as it was after."""
        kept = (name for name in self.results if name in own.buffers and own.buffers[name].is_required)
        self.blanks = {name: self.results[name] for name in kept if name not in self.seeds}
        """The results that a caller must give, as zeros like the primal's buffer."""
        if missing := [
            prefix + name for name in found if prefix + name not in ours and (is_reverse or not self.results)
        ]:
            raise InvalidArtifact(f"a {derivative.kind} of {derivative.primal} needs an output {missing[0]}")
        for arg in own.args:
            with about(arg.name):
                self._check(arg, [*self.shared, *self._elements, *(prefix + name for name in (*seeded, *found))])

    def arguments(self, call: Mapping[str, Any], seeds: Mapping[str, Any]) -> dict[str, Any]:
        """The derivative's inputs, from the primal's arguments and dimensions, and the seeds by the primal's names."""
        seeded = {name: seeds.get(theirs) for name, theirs in self.seeds.items()}
        seeded |= {name: seed[index] for name, index in self._elements.items() if (seed := seeded[name]) is not None}
        return {name: call.get(name) for name in self.shared} | seeded

    def _check(self, arg: BufferArg | ScalarArg, known: list[str]) -> None:
        name, is_written = arg.name, isinstance(arg, BufferArg) and arg.is_written
        if name not in known:
            passed = (each for each in self.own.buffers.values() if each.name in self.shared or each.name in self.seeds)
            is_inferred = any(axis.name == name for each in passed for axis in each.shape or ())
            if arg.is_required if isinstance(arg, BufferArg) else not is_inferred:
                raise InvalidArtifact(f"a call of {self.derivative.primal} has nothing for it; {suggest(name, known)}")
            return
        if is_written != (name in self.results):
            raise InvalidArtifact("it must only be read" if is_written else "it must be a buffer that is written")
        if name in self.results and self.own.buffers[name].optional:
            raise InvalidArtifact("it cannot be optional")
        if name in self.seeds and isinstance(arg, BufferArg) and not arg.is_read:
            raise InvalidArtifact("it is both given and returned, so it must be inout")
        theirs = self._theirs.get(self.seeds.get(name) or self.results.get(name) or name)
        if not (arg.dtype.is_integer and name in self.own.scalars if theirs is None else self._matches(arg, theirs)):
            raise InvalidArtifact(f"'{arg}' does not go with the primal's '{theirs or f'dimension {name}'}'")

    def _matches(self, arg: BufferArg | ScalarArg, theirs: BufferArg | ScalarArg) -> bool:
        if isinstance(arg, BufferArg) and isinstance(theirs, BufferArg):
            return (
                arg.dtype == theirs.dtype
                and len({len(each.shape) for each in (arg, theirs) if each.shape is not None}) < 2
            )
        if isinstance(arg, BufferArg):  # The parts of a scalar's cotangent, which the caller adds up.
            return arg.name in self.results and arg.dtype.is_float and not arg.is_required
        if isinstance(theirs, BufferArg):  # The seed for one element.
            is_single = theirs.shape is not None and all(axis.to_data() == 1 for axis in theirs.shape)
            return arg.name in self.seeds and arg.dtype.is_float and (is_single or arg.name in self._elements)
        return arg.dtype == theirs.dtype or (arg.dtype.is_integer and theirs.dtype.is_integer)
