"""Writes a compiled Triton kernel's signature as `params`, and what its compiler assumed as `where` and `align`."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from kerndex.formats.arguments import parse_condition
from kerndex.formats.contract import Contract
from kerndex.formats.errors import InvalidArtifact, about, suggest
from kerndex.formats.expressions import NAME, UNITS, parse_expression, stride_name
from kerndex.formats.payloads.ptx import Ptx, loadable_ptx
from kerndex.formats.payloads.ptx_usage import usages
from kerndex.registry.triton.terms import BY_TYPE_NAME, DIVISIBLE, Source, check_known, plain

_STRIDE = re.compile(rf"stride\(\s*({NAME})\s*,\s*(\d+)\s*\)")
_MAX_WARPS = 32
_UNSUPPORTED = {
    "global_scratch_size": "global scratch memory, as tl.make_tensor_descriptor does",
    "profile_scratch_size": "a profiler's scratch memory",
    "instrumentation_mode": "instrumentation",
    "launch_cooperative_grid": "a cooperative launch",
}


class Translation:
    def __init__(
        self, unit: Any, given: dict[str, Any], sources: Mapping[str, Source], chosen: Collection[str]
    ) -> None:
        """`unit` is Triton's `ASTSource`. `chosen` names the parameters that were made constants on purpose."""
        names = unit.fn.arg_names
        check_known("params", sources, names)
        constants = {names[path[0]]: plain(value) for path, value in unit.constants.items()}
        constexprs = {*chosen, *(each.name for each in unit.fn.params if each.is_constexpr)}
        declared = {text.partition(":")[0].strip() for text in given["args"]}
        self._numbers = {
            name: each for name, each in constants.items() if name in constexprs - declared and type(each) is int
        }
        args = [
            head + bracket + self._fill_in(rest) for head, bracket, rest in (a.partition("[") for a in given["args"])
        ]
        self._contract = Contract({"args": args})
        self._strides = {stride_name(m[1], int(m[2])) for each in sources.values() for m in _STRIDE.finditer(each.text)}
        self._where = [self._fill_in(condition) for condition in given.get("where", [])]
        self._align = dict(given.get("align", {}))
        self._params: list[str] = []
        self._static: list[str] = []
        for position, name in enumerate(names):
            kind, source = unit.signature[name], sources.get(name, Source(name))
            with about(f"Triton's parameter {name}"):
                if not isinstance(kind, str) or kind.startswith("tensordesc"):
                    raise InvalidArtifact("tuples and tensor descriptors cannot be passed")
                divisor = dict(unit.attrs.get((position,), ())).get(DIVISIBLE, 1)
                if name in constants:
                    if name in sources or name in declared or (name not in constexprs and constants[name] is not None):
                        self._fix(source, constants[name])
                elif kind.startswith("*"):
                    self._pass_buffer(source.text, re.sub(r"^\*k?", "", kind), divisor)
                else:
                    self._pass_scalar(name, source, kind, divisor)
        if unused := sorted(self._contract.buffers.keys() - self._params):
            raise InvalidArtifact(f"args: no parameter gets {unused[0]}; params can say which one does")
        self._grid = [self._fill_in(axis) for axis in given["grid"]] or ["1"]
        with about("where"):
            where = list(dict.fromkeys(str(parse_condition(each)) for each in self._where))
        self.fields = {**given, "args": args, "grid": self._grid, "where": where, "align": self._align}

    def builds(self, compiled: Any) -> list[dict[str, Any]]:
        metadata = compiled.metadata
        if metadata.target.backend != "cuda":
            raise InvalidArtifact(f"it is compiled for {metadata.target.backend}, and only CUDA is taken")
        for name, need in _UNSUPPORTED.items():
            if getattr(metadata, name, None):
                raise InvalidArtifact(f"it needs {need}, which kerndex does not provide")
        if metadata.num_warps > _MAX_WARPS:
            raise InvalidArtifact(f"it has {metadata.num_warps} warps, and a block holds {_MAX_WARPS}")
        text = compiled.asm["ptx"].encode()
        ptx = Ptx(loadable_ptx(text))
        self._check_accesses(ptx, metadata.name)
        # The rest are Triton's scratch pointers, whose number depends on its version.
        hidden = len(ptx.parameter_names(metadata.name)) - len(self._params)
        build = {
            "entry": metadata.name,
            "params": [*self._params, *["u64: 0"] * hidden],
            "static": self._static,
            "block": [32 * metadata.num_warps],
            "shared": metadata.shared,
        }
        if metadata.num_ctas > 1:
            # One program is then a cluster of blocks.
            build["grid"] = [f"({self._grid[0]}) * {metadata.num_ctas}", *self._grid[1:]]
            build["cluster"] = [metadata.num_ctas]
        return [
            {**build, "format": "cuda_cubin", "payload": compiled.asm["cubin"]},
            {**build, "format": "cuda_ptx", "payload": text},
        ]

    def _check_accesses(self, ptx: Ptx, entry: str) -> None:
        """Triton has no `const` to go by."""
        for param, use in zip(self._params, usages(ptx.body(entry), ptx.parameter_names(entry)), strict=False):
            buffer = self._contract.buffers.get(param)
            if buffer and buffer.access == "in" and use.is_written:
                raise InvalidArtifact(f"args has {buffer}, but the kernel writes to it")
            if buffer and buffer.access == "out" and use.is_atomic:
                raise InvalidArtifact(f"args has {buffer}, but atomics see what it held; make it zeroed or inout")

    def _fix(self, source: Source, value: Any) -> None:
        """The value is compiled in: a constexpr, or an argument that was 1 or None in the sample launch."""
        scalar = self._contract.scalars.get(source.text)
        if source.value == value and value is not None:
            return
        if type(value) is not int or source.value is not None or (scalar and not scalar.dtype.is_integer):
            raise InvalidArtifact(f"it is compiled in as {value!r:.40}, so it cannot be given {source.text}")
        stride = _STRIDE.fullmatch(source.text)
        expression = parse_expression(self._integer(source.text, is_assumed=True))
        if stride and value == 1 and int(stride[2]) + 1 < len(self._contract.buffers[stride[1]].shape or ()):
            raise InvalidArtifact(
                f"{source.text} was 1, so the sample was transposed. Declare {stride[1]} with its axes in the order "
                "that they have in memory, and give its strides accordingly"
            )
        self._demand(f"{expression} == {value}")

    def _pass_buffer(self, text: str, element: str, divisor: int) -> None:
        buffer = self._contract.buffers.get(text)
        if not buffer:
            raise InvalidArtifact(f"args has no buffer {text!r}; {suggest(text, self._contract.buffers)}")
        if BY_TYPE_NAME.get(element) != buffer.dtype:
            raise InvalidArtifact(f"it is compiled for {BY_TYPE_NAME.get(element, element)}, but args has {buffer}")
        if buffer.optional:
            raise InvalidArtifact(f"{text} cannot be optional: Triton decides `is None` when it compiles")
        if divisor > 1:
            self._align[text] = max(divisor, self._align.get(text, 1))
        self._params.append(text)

    def _pass_scalar(self, name: str, source: Source, kind: str, divisor: int) -> None:
        dtype, text = BY_TYPE_NAME.get(kind), source.text
        if not dtype or not dtype.code:
            raise InvalidArtifact(f"a scalar of type {kind} cannot be passed")
        if source.dtype not in (None, dtype):
            raise InvalidArtifact(f"it is compiled as {dtype}, but params has {source.dtype}")
        scalar = self._contract.scalars.get(text)
        if scalar and scalar.dtype != dtype and not (scalar.dtype.is_integer and dtype.is_integer):
            raise InvalidArtifact(f"it is compiled as {dtype}, but args has {scalar}")
        if source.value is not None and not dtype.is_integer:
            self._static.append(f"{name}: {dtype} = {text}")
            text = name
        elif not scalar or dtype.is_integer:
            text = self._integer(text, is_assumed=divisor > 1)
            if divisor > 1:
                self._demand(f"({text}) % {divisor} == 0")
        self._params.append(f"{dtype}: {text}")

    def _demand(self, text: str) -> None:
        condition = parse_condition(text)
        if condition.names:
            self._where.append(text)
        elif not condition.holds({}):
            raise InvalidArtifact(f"it is compiled on the assumption that {text}, which never holds")

    def _integer(self, text: str, is_assumed: bool) -> str:
        """A stride stays one only where that is known to be safe. Otherwise it is that of a contiguous array.

        `where` cannot speak of strides, so nothing can be assumed of them. And if another buffer gets none for
        that axis, the kernel may well use this one for both.
        """

        def spell(stride: re.Match[str]) -> str:
            buffer, axis = self._contract.buffers.get(stride[1]), int(stride[2])
            shape = (buffer and buffer.shape) or ()
            if axis >= len(shape):
                raise InvalidArtifact(f"{stride[0]} needs a buffer that is declared with that axis")
            peers = (name for name, each in self._contract.buffers.items() if len(each.shape or shape) == len(shape))
            if not is_assumed and all(stride_name(name, axis) in self._strides for name in peers):
                return stride[0]
            return f"({' * '.join(f'({extent})' for extent in shape[axis + 1 :]) or 1})"

        expression = parse_expression(self._fill_in(text))
        with about("it needs an argument or a dimension of its name, or else a value in params"):
            self._contract.check_names((name for name in expression.names if name.isidentifier()), also=[UNITS])
        return _STRIDE.sub(spell, str(expression))

    def _fill_in(self, text: object) -> str:
        """Put the constexprs' values for their names."""
        return re.sub(rf"\b{NAME}\b(?!\s*\()", lambda name: str(self._numbers.get(name[0], name[0])), str(text))
