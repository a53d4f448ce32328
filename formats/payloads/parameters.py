"""Holds what a variant passes against what its entry takes."""

from collections.abc import Sequence
from typing import Any

from kerndex.formats.dtypes import DTYPES, DType
from kerndex.formats.errors import InvalidArtifact
from kerndex.formats.params import Leaf, Param, leaves, placed
from kerndex.formats.payloads.signatures import INTEGER, OPAQUE, POINTER, STRUCT, Parameter, Signature, Type
from kerndex.formats.variant import Variant

# C has no names for these, so it holds their bits in an integer of either sign.
_AS_BITS = {"bool": 8, "f8e4m3": 8, "f8e5m2": 8, "f16": 16, "bf16": 16}
_AFTER_POINTERS = {"params": (4,), "range": (8, 8, 8)}
"""The sizes of the integers that these ABIs pass after the array."""
_IN_REGISTERS = 16
"""A larger struct goes in memory, whatever its members are."""


class Fitting:
    """Checks signatures one after another, and gathers what the variant must do to suit them all."""

    def __init__(self, variant: Variant, is_spelled_out: bool) -> None:
        """`is_spelled_out` says that the order of the parameters was given, and is not merely that of `args`."""
        self._variant, self._is_spelled_out = variant, is_spelled_out
        self._retyped: dict[int, str] = {}
        self.align = dict(variant.align)

    @property
    def params(self) -> list[Any]:
        def spell(param: Param) -> Any:
            return [*map(spell, param)] if isinstance(param, list) else self._retyped.get(id(param), param.text)

        return [*map(spell, self._variant.params)]

    def check(self, signature: Signature) -> None:
        if signature.result != "void":
            raise InvalidArtifact(f"it returns {signature.result}, which a launch would drop; write it to a buffer")
        if signature.is_variadic:
            raise InvalidArtifact("it takes a variable number of parameters")
        params, taken = self._variant.params, list(signature.parameters)
        if (abi := self._variant.abi) in _AFTER_POINTERS:
            found, sizes = [(each.type.size, each.type.kind[0] in "iu") for each in taken], _AFTER_POINTERS[abi]
            if found != [(8, False), *((size, True) for size in sizes)]:
                passed = ", ".join(f"int{8 * size}_t" for size in sizes)
                raise InvalidArtifact(f'it takes ({_list(taken)}), but abi = "{abi}" passes (void* const*, {passed})')
            return
        if self._variant.abi == "grid":
            if not taken or not _may_be_grid(taken.pop().type):
                raise InvalidArtifact(
                    f'it takes ({_list(signature.parameters)}), but abi = "grid" passes a const kdx_grid* last'
                )
        elif taken and taken[-1].is_grid:
            raise InvalidArtifact(f'its last parameter is {taken[-1]}, which needs abi = "grid"')
        if len(taken) != len(params):
            raise InvalidArtifact(
                f"it takes {len(taken)} parameter{'s' * (len(taken) != 1)} ({_list(taken)}), "
                f"but the contract passes {len(params)} ({', '.join(map(self._describe, params))})"
            )
        for number, (param, parameter, size) in enumerate(
            zip(params, taken, self._variant.block.sizes, strict=True), 1
        ):
            if (reason := self._objection(param, size, parameter.type)) is not None:
                raise InvalidArtifact(
                    f"parameter {number} is {parameter}, but the contract passes {self._describe(param)}{reason}"
                )
        if not self._is_spelled_out:
            self._check_order(taken)

    def _check_order(self, taken: Sequence[Parameter]) -> None:
        """Parameters of one type that have changed places would pass every other check."""
        ours, theirs = [leaf.name for leaf in leaves(self._variant.params)], [each.name for each in taken]
        # M, N, K are m, n, k, unless case tells two names apart.
        fold = str.lower if all(len({*map(str.lower, names)}) == len({*names}) for names in (ours, theirs)) else str
        for number, (our, their) in enumerate(zip(ours, theirs, strict=True), 1):
            if fold(our) != fold(their) and fold(our) in map(fold, theirs) and fold(their) in map(fold, ours):
                raise InvalidArtifact(
                    f"parameter {number} is called {their}, but would get {our}: it takes ({', '.join(theirs)}), and "
                    f"args has ({', '.join(ours)}). Reorder args, or give the order that you mean as params"
                )

    def _objection(self, param: Param, size: int, taken: Type) -> str | None:
        """The end of a message, which may be empty; None if they agree."""
        if taken.size and taken.size != size:
            return f": {size} bytes in place of {taken.size}"
        if self._variant.key.format == "cpu_object" and (oddity := _oddity(taken)):
            return f": {oddity} cannot be passed by value on a CPU; take a pointer to it"
        if taken.kind == OPAQUE:
            return None
        if isinstance(param, list) and len(param) > 1 and taken.kind != STRUCT:
            return ""
        by_offset = dict(placed(param))
        for offset, member in taken.flatten():
            leaf = by_offset.get(offset)
            if member.kind == OPAQUE and (leaf or not member.size):
                continue
            reason = self._leaf_objection(leaf, member) if leaf and leaf.dtype.size == member.size else ""
            if reason is not None and taken.kind == STRUCT:
                ours = self._describe(leaf) if leaf else "nothing"
                return f": at byte {offset} it has {member.text}, where the contract has {ours}{reason}"
            if reason is not None:
                return reason
        return None

    def _leaf_objection(self, leaf: Leaf, taken: Type) -> str | None:
        if leaf.kind in ("pointer", "reference"):
            return self._pointer_objection(leaf, taken)
        dtype = leaf.dtype
        if taken.kind == POINTER:
            return None if leaf.expression and leaf.expression.to_data() == 0 and dtype.is_integer else ""
        if taken.kind == dtype.name or (dtype.is_integer and taken.kind in _AS_BITS and taken.kind != "bool"):
            return None
        other = DTYPES.get(taken.kind)
        if taken.kind != INTEGER and not (other and other.is_integer):
            return ""
        if dtype.is_integer and other:
            return self._retype(leaf, other)
        return None if dtype.is_integer or dtype.name == "bool" else ""

    def _retype(self, leaf: Leaf, dtype: DType) -> str | None:
        """`int n` for a u32 is right for most values. Passing it as an i32 has each launch refuse the others."""
        value = leaf.expression or leaf.name
        self._retyped[id(leaf)] = f"{dtype}: {value}"
        fixed = self._variant.constants.get(str(value), leaf.expression and leaf.expression.to_data())
        return f": {fixed} does not fit" if type(fixed) is int and not dtype.fits(fixed) else None

    def _pointer_objection(self, leaf: Leaf, taken: Type) -> str | None:
        if leaf.is_untyped:
            return None if taken.kind in (POINTER, INTEGER, "u64", "i64") else ""
        if taken.kind not in (POINTER, INTEGER):
            return ""
        buffer = self._variant.contract.buffers.get(leaf.name)
        if buffer and taken.alignment > self._variant.alignment(leaf.name):
            self.align[leaf.name] = max(taken.alignment, self.align.get(leaf.name, 1))
        if not taken.target:
            return None
        if buffer and buffer.is_written and taken.target.is_const:
            return ": an output cannot be const"
        if not _holds(taken.target, self._variant.declared[leaf.name].dtype):
            is_unknown = taken.target.kind == STRUCT and not taken.target.fields
            cause = ": the compiler lists no members for a struct that the code never uses" * is_unknown
            return f'{cause}. If that is meant, pass it as "ptr: {leaf.name}" in params' if buffer else cause
        return None

    def _describe(self, param: Param) -> str:
        if isinstance(param, list):
            return f"{{{', '.join(map(self._describe, param))}}}"
        if param.text == param.name:
            return str(self._variant.declared[param.name])
        return (
            f"{param.text} (a {self._variant.declared[param.name].dtype}*)" if param.kind == "reference" else param.text
        )


def _oddity(taken: Type) -> str:
    """Why a C compiler would not pass this as it passes a struct of integers, floats and pointers."""
    members = [member for _, member in taken.flatten()]
    if taken.size > _IN_REGISTERS or taken.oddity:
        return taken.oddity
    if any(member.kind in ("f16", "bf16") for member in members):
        return "a 16-bit float"
    return "a union or a bit field" * any(member.kind == OPAQUE and member.size > 1 for member in members)


def _holds(target: Type, dtype: DType) -> bool:
    """Whether a pointer to `target` may be given an array of `dtype`."""
    if target.kind == STRUCT:
        # An array of records is declared by one of their members' types, or as bytes.
        return dtype.name == "u8" or any(_holds(member, dtype) for member in {member for _, member in target.fields})
    if target.kind == POINTER:
        return dtype.name in ("u64", "i64")
    bits = _AS_BITS.get(dtype.name)
    return target.kind in (OPAQUE, dtype.name, f"u{bits}", f"i{bits}")


def _may_be_grid(taken: Type) -> bool:
    return taken.kind == POINTER and (not taken.target or taken.target.kind in (STRUCT, OPAQUE))


def _list(parameters: Sequence[Parameter]) -> str:
    return ", ".join(map(str, parameters))
