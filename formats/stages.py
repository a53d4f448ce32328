"""A pipeline as its record has it: scratch buffers, and stages that name kernels and what each is given."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from kerndex.formats.arguments import BufferArg, ScalarArg, parse_argument
from kerndex.formats.contract import Contract, Shape, check_unique
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, LimitExceeded, about, suggest
from kerndex.formats.expressions import NAME, Expression, parse_expression, split_list
from kerndex.formats.fields import expect, field, strings
from kerndex.formats.keys import parse_versioned

MAX_STAGES = 4096
"""Also when the pipelines among them are spelled out."""

_VIEW = re.compile(rf"({NAME}) ?(?:\[([^\[\]]*)\])? ?(?:\bas ?\[([^\[\]]*)\])?")
_QUOTED = re.compile(r"true|false|-?[0-9]{0,30}\.[0-9]{1,30}")
_SCRATCH = re.compile(r"\s*\w+\s*:\s*\w+\s*\[.*\]\s*", re.DOTALL)


class View(NamedTuple):
    """A buffer, one row or a range of rows of it, perhaps in another shape. Always one run of memory."""

    buffer: BufferArg
    rows: tuple[Expression, ...] = ()
    """An index, or a start and a stop."""
    shape: tuple[Expression, ...] | None = None

    def __str__(self) -> str:
        rows = f"[{':'.join(map(str, self.rows))}]" * bool(self.rows)
        return f"{self.buffer.name}{rows}" + ("" if self.shape is None else f" as [{', '.join(map(str, self.shape))}]")

    def place(self, whole: Shape, values: Mapping[str, int]) -> tuple[int, Shape]:
        """Its first element's number in a buffer of the shape `whole`, and its own shape."""
        first, shape = 0, whole
        if self.rows:
            start, *stops = (each.evaluate(values) for each in self.rows)
            if not whole or not 0 <= start <= (stop := stops[0] if stops else start + 1) <= whole[0]:
                raise ArgumentMismatch(f"{self} does not lie within {self.buffer.name}, of shape {whole}")
            first, shape = start * math.prod(whole[1:]), (stop - start,) * len(stops) + whole[1:]
        if self.shape is None:
            return first, shape
        asked = tuple(axis.evaluate(values) for axis in self.shape)
        if math.prod(asked) != math.prod(shape) or min(asked, default=0) < 0:
            raise ArgumentMismatch(f"{self} would give the shape {asked} to {math.prod(shape)} elements")
        return first, asked


Given: TypeAlias = View | ScalarArg | Expression | float | bool
"""What a stage's argument is: a part of a buffer, one of the pipeline's scalars, an integer, or a fixed value."""


class Stage(NamedTuple):
    number: int
    target: str
    version: int
    args: dict[str, Given]

    @property
    def kernel(self) -> str:
        return f"{self.target}.v{self.version}"

    def __str__(self) -> str:
        return f"stage {self.number} ({self.kernel})"


class Stages:
    """Checked against the pipeline's own contract. `formats/linking.py` holds them against their kernels'."""

    def __init__(self, data: Mapping[str, Any], contract: Contract) -> None:
        self._contract = contract
        texts, listed = strings(data, "scratch"), field(data, "stages", list)
        if max(len(texts), len(listed)) > MAX_STAGES:
            raise LimitExceeded(f"a pipeline has at most {MAX_STAGES} stages, and as many scratch buffers")
        with about("scratch"):
            scratch = [*map(self._parse_scratch, texts)]
            check_unique([*{*contract.buffers, *contract.scalars, *contract.dimensions}, *(a.name for a in scratch)])
        self.scratch = {arg.name: arg for arg in scratch}
        self._buffers = contract.buffers | self.scratch
        if not listed:
            raise InvalidArtifact("stages is empty")
        if contract.in_place:
            raise InvalidArtifact("a pipeline has no in_place: declare the buffer inout")
        self.listed = [self._parse_stage(number, stage) for number, stage in enumerate(listed, 1)]

    @property
    def kernels(self) -> list[tuple[str, int]]:
        return [*dict.fromkeys((stage.target, stage.version) for stage in self.listed)]

    @property
    def names(self) -> set[str]:
        """The integers that shapes or computed arguments depend on. One that is only passed on is not among them."""
        used = [axis for arg in self.scratch.values() for axis in arg.shape or ()]
        for given in (given for stage in self.listed for given in stage.args.values()):
            used += [*given.rows, *(given.shape or ())] if isinstance(given, View) else []
            used += [given] if isinstance(given, Expression) else []
        return {name for expression in used for name in expression.names}

    def to_data(self) -> dict[str, Any]:
        return {
            "scratch": [f"{arg.name}: {arg.dtype}{arg.shape_text}" for arg in self.scratch.values()],
            "stages": [
                {"kernel": stage.kernel, "args": {name: _given_data(stage.args[name]) for name in sorted(stage.args)}}
                for stage in self.listed
            ],
        }

    def _parse_scratch(self, text: str) -> BufferArg:
        arg = parse_argument(text.replace(":", ": inout ", 1)) if _SCRATCH.fullmatch(text) else None
        if not isinstance(arg, BufferArg) or arg.shape is None:
            raise InvalidArtifact(f"{text!r:.80}: expected a name, a dtype and a shape, such as 't: f32[n]'")
        self._contract.check_names(name for axis in arg.shape for name in axis.names)
        return arg

    def _parse_stage(self, number: int, stage: Any) -> Stage:
        with about(f"stage {number}"):
            if unknown := [key for key in expect(stage, dict) if key not in ("kernel", "args")]:
                raise InvalidArtifact(f"unknown key {unknown[0]!r:.80}; {suggest(unknown[0], ['kernel', 'args'])}")
            (target, version), args = parse_versioned(field(stage, "kernel", str)), {}
            for name, value in field(stage, "args", dict, {}).items():
                with about(f"{expect(name, str):.80}"):
                    if value is not None:
                        args[name] = self._parse_given(value.item() if getattr(value, "ndim", None) == 0 else value)
        return Stage(number, target, version, args)

    def _parse_given(self, value: Any) -> Given:
        if isinstance(value, bool | float):
            return value
        if not isinstance(value, int | str):
            raise InvalidArtifact(
                f"a {type(value).__name__} cannot be part of a stage: declare it in args, and name it here"
            )
        if isinstance(value, str) and value not in self._contract.scalars and _QUOTED.fullmatch(value):
            raise InvalidArtifact(f"write {value} without quotes")
        text, contract = " ".join(value.split()) if isinstance(value, str) else value, self._contract
        if isinstance(text, str) and text in contract.scalars:
            return contract.scalars[text]
        if isinstance(text, str) and (match := _VIEW.fullmatch(text)):
            if match[1] in self._buffers:
                return self._parse_view(self._buffers[match[1]], match[2], match[3])
            if text not in contract.dimensions and text not in ("inf", "nan"):
                known = [*self._buffers, *contract.scalars, *sorted(contract.dimensions)]
                raise InvalidArtifact(f"{match[1]} is neither an argument nor scratch; {suggest(match[1], known)}")
        if text in ("inf", "-inf", "nan") and text not in contract.dimensions:
            return float(text)
        expression = parse_expression(text)
        contract.check_names(expression.names)
        return expression

    def _parse_view(self, buffer: BufferArg, rows: str | None, shape: str | None) -> View:
        parts = [] if rows is None else [part.strip() for part in rows.split(":")]
        if parts and (len(parts) > 2 or len(split_list(rows or "")) != 1 or not buffer.shape):
            raise InvalidArtifact("a part is x[i] or x[a:b], along the first axis of a buffer with a declared shape")
        ends = ["0", str(buffer.shape[0])] if buffer.shape else []
        view = View(
            buffer,
            tuple(parse_expression(part or end) for part, end in zip(parts, ends, strict=False)),
            None if shape is None else tuple(map(parse_expression, split_list(shape))),
        )
        self._contract.check_names(name for each in (*view.rows, *(view.shape or ())) for name in each.names)
        return view


def _given_data(given: Given) -> Any:
    if isinstance(given, bool | float):
        return given if math.isfinite(given) else str(given)  # JSON has no number for these.
    return (
        given.to_data() if isinstance(given, Expression) else given.name if isinstance(given, ScalarArg) else str(given)
    )
