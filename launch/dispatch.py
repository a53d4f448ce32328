"""Writes the function that a kernel is called through.

A loop over the arguments costs more than the launch itself, so the loop is unrolled once for each kind of
signature. The source is made of this module's own text and of integers. Nothing from a manifest, file or
request enters it: the arguments' names are set on the finished code object, as data.

Unrolled here is only what can change from one call to the next with the same plan: addresses, and scalars
that no check depends on. Whatever fails a quick test goes to the binder, which decides and words the error.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, combinations
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from kerndex.formats.arguments import BufferArg, ScalarArg
from kerndex.formats.variant import Variant
from kerndex.launch.backend import Frozen
from kerndex.launch.plan import Operand

_F32_MAX = 3.4028234663852886e38
_START_ON_STREAM = [
    "try: ready = arguments[stream()]",
    "except KeyError: ready = prepare()",
    "if status := start(*ready): recover(status)",
]


class Dispatch(NamedTuple):
    """In the source, v2 is the third argument, q2 the same given by position, p2 its address, f2 its form."""

    variant: Variant
    operands: Sequence[Operand]

    def launcher(self, scope: dict[str, Any]) -> Callable[..., Any]:
        buffers = self.variant.contract.buffer_positions
        operands = [
            f"{'c' if source == 'constant' else 'p' if source == 'address' else 'v'}{i}" for source, i in self.operands
        ]
        constants = [f"c{i}" for i in range(sum(source == "constant" for source, _ in self.operands))]
        outputs = [f"v{i}" for i, arg in buffers if arg.is_written]
        return self._function(
            scope,
            f"{_tuple([f's{i}' for i, _ in buffers])} = plan.spans",
            f"if (launch := plan.launch) is not None and not ({' or '.join(self._doubts()) or 'False'}):",
            *([f"    {_tuple(constants)} = plan.constants"] if constants else []),
            f"    launch({', '.join(operands)})",
            f"    result = {', '.join(outputs) or 'None'}",
            "else:",
            f"    result = binder.run(plan, {self._values()}, {self._addresses()})",
            "if batches: count()",
            "return result",
        )

    def binder(self, scope: dict[str, Any]) -> Callable[..., Any]:
        return self._function(scope, f"return binder.freeze(plan, {self._values()}, {self._addresses()})")

    def _function(self, scope: dict[str, Any], *ending: str) -> Callable[..., Any]:
        names = [arg.name for arg in self.variant.contract.args]
        positions = range(len(names))
        parameters = [*(f"q{i}" for i in positions), "*surplus", *(f"v{i}" for i in positions), "**unknown"]
        if names:
            parameters.insert(len(names), "/")
        code = _compile("\n".join(_define("kernel", parameters, [*self._opening(), *ending])))
        # Locals are reached by number, so renaming them changes only which keywords match. The others get
        # names that no argument can have.
        renamed = {f"v{i}": name for i, name in enumerate(names)}
        code = code.replace(co_varnames=tuple(renamed.get(name, f".{name}") for name in code.co_varnames))
        function = FunctionType(code, scope, argdefs=(None,) * len(names))
        function.__kwdefaults__ = dict.fromkeys(code.co_varnames[len(names) : 2 * len(names)])
        return function

    def _opening(self) -> Iterator[str]:
        """Gathers the arguments, and finds their plan."""
        yield "if surplus or unknown: binder.refuse(surplus, unknown)"
        integers = []
        for i, arg in enumerate(self.variant.contract.args):
            yield f"if q{i} is not None: v{i} = q{i} if v{i} is None else binder.refuse_twice({i})"
            if isinstance(arg, ScalarArg) and arg.name in self.variant.names:
                yield f"if v{i} is not None and type(v{i}) is not int: v{i} = binder.convert({i}, v{i})"
                integers.append(f"v{i}")
            elif isinstance(arg, ScalarArg):
                yield f"if not ({_plainly_fits(arg, f'v{i}')}): v{i} = binder.convert({i}, v{i})"
        buffers = [i for i, _ in self.variant.contract.buffer_positions]
        yield "plan = binder.recent"
        same = [
            f"matches({', '.join(f'v{i}' for i in buffers)})",
            *(f"{v} == plan.key[{len(buffers) + n}]" for n, v in enumerate(integers)),
        ]
        yield f"if (matches := plan.matches) is not None and {' and '.join(same)}:"
        yield "    address = plan.address"
        yield from (f"    p{i} = address(v{i})" for i in buffers)
        yield "else:"
        yield from (f"    p{i}, f{i} = readers.get(type(v{i}), read)(v{i})" for i in buffers)
        yield f"    key = {_tuple([*(f'f{i}' for i in buffers), *integers])}"
        yield f"    if plan.key != key: plan = binder.plan(key, {self._values()})"

    def _doubts(self) -> Iterator[str]:
        """Each is true if an address may be misaligned, or two buffers may overlap."""
        for i, arg in self.variant.contract.buffer_positions:
            if (alignment := self.variant.alignment(arg.name)) > 1:
                yield f"p{i} & {alignment - 1:d}"
        for (i, first), (j, second) in combinations(self.variant.contract.buffer_positions, 2):
            if {first.name, second.name} in self.variant.contract.in_place:
                yield f"(-s{i} < p{i} - p{j} < s{j} and (p{i} != p{j} or not plan.may_coincide))"
            elif first.is_written or second.is_written:
                yield f"-s{i} < p{i} - p{j} < s{j}"

    def _values(self) -> str:
        return f"[{', '.join(f'v{i}' for i in range(len(self.variant.contract.args)))}]"

    def _addresses(self) -> str:
        args = enumerate(self.variant.contract.args)
        return f"[{', '.join(f'p{i}' if isinstance(arg, BufferArg) else '0' for i, arg in args)}]"


def bound_call(
    scope: dict[str, Any], frozen: Frozen, watches: Sequence[tuple[Callable[[], int], int, int]], result: Any
) -> Callable[[], Any]:
    """Each watch is a function, the address that it must still give, and the position of its argument."""
    make = FunctionType(_bound_call_maker(len(watches), frozen.stream is not None), scope)
    again: Callable[[], Any] = make(result, *frozen, *chain.from_iterable(watches))
    return again


@lru_cache(maxsize=256)
def _bound_call_maker(watches: int, has_stream: bool) -> CodeType:
    parameters = ["result", *Frozen._fields, *(f"{part}{i}" for i in range(watches) for part in ("watch", "p", "at"))]
    body = [
        *(f"if watch{i}() != p{i}: binder.refuse_moved(at{i})" for i in range(watches)),
        *(_START_ON_STREAM if has_stream else ["start(*arguments)"]),
        "if batches: count()",
        "return result",
    ]
    return _compile("\n    ".join([f"def make({', '.join(parameters)}):", *_define("again", [], body), "return again"]))


def _define(name: str, parameters: list[str], body: list[str]) -> list[str]:
    return [
        f"def {name}({', '.join(parameters)}):",
        "    try:",
        *(f"        {line}" for line in body),
        "    except Error as error:",
        "        binder.blame(error)",
        "        raise",
    ]


def _plainly_fits(arg: ScalarArg, variable: str) -> str:
    if arg.dtype.is_integer:
        low, high = arg.dtype.limits
        return f"type({variable}) is int and {low:d} <= {variable} <= {high:d}"
    if arg.dtype.name == "f32":
        return f"type({variable}) is float and {-_F32_MAX} <= {variable} <= {_F32_MAX}"
    return f"type({variable}) is {'bool' if arg.dtype.name == 'bool' else 'float'}"


def _tuple(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


@lru_cache(maxsize=256)
def _compile(source: str) -> CodeType:
    module = compile(source, "<kerndex dispatch>", "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))
