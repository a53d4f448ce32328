"""Works out from its instructions what a PTX entry does with each parameter. It may miss a use.

In a compiler's PTX, where a register holds one value, a use that it finds is real.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

_STATEMENT = re.compile(r"\b([a-z][\w.:]*+)\s++([^;]*+)")
_REGISTER = re.compile(r"%?[\w$]++")
_CARRIERS = ("cvta", "mov", "add", "sub", "mad", "selp")
"""The instructions by which an address gets from a parameter to an access."""


@dataclass
class Usage:
    is_pointer: bool = False
    is_read: bool = False
    is_written: bool = False
    is_atomic: bool = False
    element: str = ""
    """The PTX type of its accesses, or of the arithmetic on a scalar: "f32", "u8", "b32"."""


def usages(body: str, parameters: list[str]) -> list[Usage]:
    """`parameters` are their names in the PTX."""
    found = {name: Usage() for name in parameters}
    origins: dict[str, set[str]] = defaultdict(set)
    """For each register, the parameters that its value may have come from."""
    for statement in re.sub(r"\.(?:loc|reg)\b[^\n;]*+|[\w$]++:(?!:)|@!?%?\w++", " ", body).split(";"):
        if not (match := _STATEMENT.search(statement)):
            continue
        verb, *suffixes = match[1].split(".")
        before, _, rest = match[2].partition("[")
        address = next(iter(_REGISTER.findall(rest)), "")
        target, *sources = _REGISTER.findall(before) or [""]
        if "param" in suffixes and address in found:
            origins[target] = {address}
        elif address and verb in ("ld", "st", "atom", "red", "cp"):
            accessed = _REGISTER.findall(rest.partition("[")[2])[:1] if verb == "cp" else [address]
            for usage in (found[name] for register in accessed for name in origins[register]):
                usage.is_pointer = True
                usage.is_read |= verb != "st"
                usage.is_written |= verb not in ("ld", "cp")
                usage.is_atomic |= verb in ("atom", "red")
                usage.element = usage.element or (suffixes[-1] if verb != "cp" and suffixes else "")
        elif verb in _CARRIERS and not {"f32", "f64"} & {*suffixes}:
            # Of a multiply-add, only the addend can be an address.
            origins[target] |= {name for each in sources[-(verb == "mad") :] for name in origins[each]}
            for name in origins[target] if verb == "cvta" else ():
                found[name].is_pointer = True
        elif suffixes and suffixes[-1] in ("f32", "f64"):
            for name in (name for each in sources for name in origins[each]):
                found[name].element = suffixes[-1]
    return list(found.values())
