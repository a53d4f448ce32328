"""Checks what the kernels of one build say of each other: a pipeline's stages, a reference, a derivative's primal."""

from collections.abc import Collection, Iterator, Mapping

from kerndex.formats.derivatives import Derivative, Pairing
from kerndex.formats.errors import InvalidArtifact, about, suggest
from kerndex.formats.keys import Name, parse_versioned
from kerndex.formats.linking import check_nesting, count_launches, link, probe_shapes
from kerndex.formats.variant import Variant
from kerndex.registry.planning import Step


def related(steps: list[Step], declared: Collection[Name]) -> list[Step]:
    """The steps, but for the pipelines that lost a stage when only some formats of all that is `declared` were kept."""
    by_name = {step.variant.key[:2]: step for step in steps}
    for step in by_name.values():
        with about(step.recipe.label):
            for role, (target, version) in _mentions(step.variant):
                if (target, version) not in declared:
                    known = (f"{each}.v{number}" for each, number in declared)
                    hint = suggest(f"{target}.v{version}", known) if len(declared) < 2000 else "add it"
                    if target.startswith("std.") and ("std.add", 1) not in declared:
                        hint = "to add the standard library, build `std` with it, as in `kerndex build std mine.toml`"
                    raise InvalidArtifact(f"{role}: this build has no {target}.v{version}; {hint:.300}")
    while lost := [name for name, step in by_name.items() if not {*step.variant.needs} <= by_name.keys()]:
        by_name = {name: step for name, step in by_name.items() if name not in lost}

    counts, depths = dict[Name, int](), dict[Name, int]()

    def measure(name: Name, within: tuple[Name, ...]) -> None:
        # A walk from as deep as an earlier one would find nothing new.
        if (stages := by_name[name].variant.stages) and depths.get(name, -1) < len(within):
            depths[name] = len(within)
            for each in stages.kernels:
                check_nesting(each, (*within, name))
                measure(each, (*within, name))
            counts[name] = count_launches(stages, counts)

    contracts = {name: step.variant.contract for name, step in by_name.items()}
    for name, step in by_name.items():
        variant = step.variant
        with about(step.recipe.label):
            if variant.stages:
                measure(name, ())
                probe_shapes(variant.contract, variant.stages, link(variant.contract, variant.stages, contracts))
            judge = variant.reference and variant.reference.kernel
            judges_judge = judge and judge in by_name and judge != name and by_name[judge].variant.reference
            if judges_judge and judges_judge.kernel == name:
                raise InvalidArtifact("reference: the two kernels would only judge each other")
            if judge and judge in contracts and contracts[judge].args != variant.contract.args:
                theirs = ", ".join(map(str, contracts[judge].args))
                raise InvalidArtifact(f"reference: {judge[0]}.v{judge[1]} must have the same args, but has {theirs}")
    derivatives = _derivatives(by_name)
    return [_linked(step, derivatives.get(step.variant.key.name)) for step in steps if step.variant.key[:2] in by_name]


def _derivatives(by_name: Mapping[Name, Step]) -> dict[str, list[Derivative]]:
    """By primal."""
    found: dict[str, list[Derivative]] = {}
    for step in by_name.values():
        if (derivative := step.variant.derivative) and (primal := by_name.get(parse_versioned(derivative.primal))):
            with about(step.recipe.label), about("derivative"):
                Pairing(derivative, primal.variant.contract, step.variant.contract)
            found.setdefault(derivative.primal, []).append(derivative)
    return found


def _linked(step: Step, derivatives: list[Derivative] | None) -> Step:
    """A primal's record lists its derivatives, so that finding them takes no search."""
    if not derivatives:
        return step
    step.variant.derivatives = sorted(derivatives)
    fields = {**step.recipe.fields, "derivatives": step.variant.to_data()["derivatives"]}
    return step._replace(recipe=step.recipe._replace(fields=fields))


def _mentions(variant: Variant) -> Iterator[tuple[str, Name]]:
    for stage in variant.stages.listed if variant.stages else ():
        yield f"stage {stage.number}", (stage.target, stage.version)
    if variant.reference and variant.reference.kernel:
        yield "reference", variant.reference.kernel
    if variant.derivative:
        yield "derivative", parse_versioned(variant.derivative.primal)
