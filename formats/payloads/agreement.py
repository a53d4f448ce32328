"""Holds a variant against its payload, and adds to it what only the payload knows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kerndex.formats.architectures import cpu_family
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, about
from kerndex.formats.payloads import mangling
from kerndex.formats.payloads.cubin import Cubin
from kerndex.formats.payloads.library import Library
from kerndex.formats.payloads.parameters import Fitting
from kerndex.formats.payloads.ptx import Ptx
from kerndex.formats.payloads.signatures import Demands, Payload, Signature
from kerndex.formats.variant import Variant

READERS: dict[str, type[Ptx | Cubin | Library]] = {"cpu_object": Library, "cuda_ptx": Ptx, "cuda_cubin": Cubin}
MAGIC_SIZE = 4
_MAGICS = {
    "vulkan_spirv": ("SPIR-V", [b"\x03\x02\x23\x07", b"\x07\x23\x02\x03"]),
    "webassembly_module": ("WebAssembly", [b"\0asm"]),
}


def check_magic(format: str, start: bytes) -> None:
    """All that is checked of the formats that are only stored."""
    if format in _MAGICS:
        name, magics = _MAGICS[format]
        if start not in magics:
            raise InvalidArtifact(
                f"it is not binary {name}: it starts with {start.hex(' ') or 'nothing'}, not {magics[0].hex(' ')}"
            )


def agree(variant: Variant, fields: Mapping[str, Any], payload: Payload, source: Payload | None = None) -> Variant:
    """`fields` are those that `variant` was made of. `source` is the same code in a form that tells more."""
    if payload.arch != cpu_family(variant.arch):
        raise InvalidArtifact(f"it is built for {payload.arch}, but arch says {variant.arch}")
    if missing := payload.unresolved:
        listed = ", ".join(map(mangling.readable, sorted(missing)[:10]))
        raise InvalidArtifact(f"it would not load: it uses {listed}, which it does not define")
    with about(f"entry {variant.entry}"):
        symbol = payload.symbols.resolve(variant.entry)
        views = [each for each in (source, payload) if each and symbol in each.symbols]
        fitting = Fitting(variant, "params" in fields)
        told = list(signatures(symbol, views))
        for signature in told:
            fitting.check(signature)
        learnt = {
            "entry": symbol,
            "params": fitting.params,
            "align": fitting.align,
            "checked": told[0].depth if told else "nothing",
        }
        # A cubin does not show this one. The others may differ by architecture, so only the payload's count.
        demands = [view.demands(symbol) for view in views]
        is_dynamic = any(each.uses_dynamic_shared for each in demands)
        learnt |= _meet(demands[-1]._replace(uses_dynamic_shared=is_dynamic), variant, fields)
        versions = {"ptx_version": payload.ptx_version, "cuda_version": payload.cuda_version}
        return Variant({**fields, **learnt, **{name: value for name, value in versions.items() if value}})


def signatures(symbol: str, views: Sequence[Payload]) -> Iterator[Signature]:
    """All that is known of an entry's parameters, the most telling first."""
    own = [signature for view in views if (signature := view.signature(symbol))]
    told = (*(view.prototype(symbol) for view in views), mangling.signature(symbol))
    # The code has the last word on their number: nvcc's debug information leaves out an unused volatile
    # parameter, and Numba passes each array of a C++ name as several.
    yield from [each for each in told if each and all(len(each.parameters) == len(it.parameters) for it in own)][:1]
    yield from own


def _meet(demands: Demands, variant: Variant, fields: Mapping[str, Any]) -> dict[str, Any]:
    block, cluster = (_fixed(variant, part) for part in ("block", "cluster"))
    if demands.block and demands.block != block:
        raise InvalidArtifact(
            f"it needs the block {list(demands.block)} (.reqntid), but block is {_show(variant, 'block')}"
        )
    if demands.max_threads and block and math.prod(block) > demands.max_threads:
        raise InvalidArtifact(
            f"it allows {demands.max_threads} threads in a block (.maxntid), but block is {_show(variant, 'block')}"
        )
    if demands.uses_dynamic_shared and "shared" not in fields:
        raise InvalidArtifact("it uses dynamic shared memory, but shared does not say how many bytes")
    if not demands.cluster or demands.cluster == cluster:
        return {}
    if variant.rule.parts["cluster"]:
        raise InvalidArtifact(
            f"it needs the cluster {list(demands.cluster)}, but cluster is {_show(variant, 'cluster')}"
        )
    return {"cluster": list(demands.cluster)}


def _fixed(variant: Variant, part: str) -> tuple[int, ...] | None:
    """None if it depends on the call."""
    try:
        return (*(axis.evaluate(variant.constants) for axis in variant.rule.parts[part]), 1, 1, 1)[:3]
    except ArgumentMismatch:
        return None


def _show(variant: Variant, part: str) -> str:
    return f"[{', '.join(map(str, variant.rule.parts[part])) or 1}]"
