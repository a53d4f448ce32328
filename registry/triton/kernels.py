"""`kerndex.from_triton`."""

from collections.abc import Mapping, Sequence
from typing import Any

from kerndex.formats.errors import InvalidArtifact, about
from kerndex.registry.manifest import check_fields
from kerndex.registry.triton.compiling import compile_function
from kerndex.registry.triton.terms import parse_source, plain
from kerndex.registry.triton.translation import Translation


def from_triton(
    kernel: Any,
    *,
    target: str,
    version: int,
    args: Sequence[str],
    grid: Sequence[int | str],
    params: Mapping[str, int | float | str] | None = None,
    arch: str | Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    **fields: Any,
) -> dict[str, Any]:
    """A kernel for `kerndex.build`, with a cubin and PTX for each architecture.

    `kernel` is a `@triton.jit` function, which is compiled for `arch` with the constexpr values in `constants` and
    Triton's `options`; or what a launch of one returned. A parameter gets the argument or dimension of its name, or
    what `params` says. `fields` are further keys of a manifest's kernel, such as `where`.
    """
    given = check_fields({"target": target, "version": version, "args": args, "grid": grid, **fields})
    constants = {name: plain(value) for name, value in (constants or {}).items()}
    with about(f"{target}.v{version}"):
        if "static" in fields:
            raise InvalidArtifact('static cannot be given; put a fixed value in params, as {"eps": 1e-5}')
        if taken := {"block", "shared", "cluster", "build"} & fields.keys():
            raise InvalidArtifact(f"{min(taken)} comes from Triton, and cannot be given")
        with about("params"):
            if not isinstance(params or {}, Mapping):
                raise InvalidArtifact('expected a dict by Triton\'s parameter names, such as {"x_ptr": "x"}')
            sources = {name: parse_source(value) for name, value in (params or {}).items()}
        if hasattr(kernel, "asm"):
            if arch or constants or options:
                raise InvalidArtifact("arch, constants and options are for a @triton.jit function; this is compiled")
            compiled = [kernel]
        elif not hasattr(kernel, "params"):
            raise InvalidArtifact(
                f"expected a @triton.jit function or one compiled kernel, not {type(kernel).__name__}. "
                "Of an autotuned function, pass what a launch returned"
            )
        elif not arch:
            raise InvalidArtifact('a @triton.jit function needs an arch to be compiled for, such as "sm_90"')
        else:
            arches = [*map(str, arch if isinstance(arch, list | tuple) else [arch])]
            compiled = compile_function(kernel, given, sources, arches, constants, options or {})
        translation = Translation(compiled[0].src, given, sources, constants)
        return {**translation.fields, "build": [build for each in compiled for build in translation.builds(each)]}
