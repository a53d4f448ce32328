"""The folder NAME.kdx.d, where each push is a .kdx file that never changes, and the rules for adding one."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.changes import Change, compare, is_same_build
from kerndex.formats.errors import Conflict, Corrupt, InvalidArtifact
from kerndex.formats.keys import PIPELINE
from kerndex.formats.signing import signatures
from kerndex.registry.copying import copies
from kerndex.registry.files import Draft, locked, opened_folder
from kerndex.registry.layers import KEPT_OPEN, NOTHING_PUSHED, Layers, Listed, Pushed, newest
from kerndex.registry.reader import Reader
from kerndex.registry.writer import write_into

OUTCOMES = ("added", "replaced", "updated", "unchanged")
"""Of a pushed variant. It is updated if it is new only in what no launch depends on."""
_NAME = re.compile(r"[0-9]{10}\.kdx")


class Verdict(NamedTuple):
    outcome: str
    is_needed: bool
    """One that only the served file has is stored too, or else the next rebuild of that file could lose it."""


class Segments:
    """For one thread at a time. Other processes may share the folder."""

    def __init__(self, registry: Path) -> None:
        self.folder = registry.with_name(f"{registry.name}.d")
        self._pushed = NOTHING_PUSHED
        self.removed: list[str] = []
        """The files that have gone from it, until the owner clears this."""
        self._open = lru_cache(KEPT_OPEN)(lambda name, *identity: Reader.open(self.folder / name))

    def read(self, files: list[Listed] | None = None) -> Pushed:
        """As the folder is now, or as another process has found it."""
        files, earlier = sorted(self._list()) if files is None else files, self._pushed.files
        if files != earlier:
            self.removed += sorted({each[0] for each in set(earlier) - set(files)})
            known = len(earlier) if files[: len(earlier)] == earlier else 0
            more = {each: partial(self._open, *each) for each in files[known:]}
            self._pushed = (self._pushed if known else NOTHING_PUSHED).extended(more)
        return self._pushed

    def draft(self) -> Draft:
        self.folder.mkdir(exist_ok=True)
        return Draft(self.folder)

    def publish(self, base: Reader, draft: Draft, upload: Reader, rebuilt: bool) -> tuple[Counter[str], list[str]]:
        """Make a verified upload a segment, durably, or change nothing.

        Returns how many variants had each outcome, and the names of the new files.
        """
        with locked(self.folder / "lock"), ExitStack() as stack:
            layers, outcomes = Layers(base, self.read()), Counter[str]()
            drafts, displaced = list[Draft](), list[KernelCallArtifact]()
            for kernel in upload.kernels():
                for need in kernel[0].variant.needs if kernel[0].format == PIPELINE else ():
                    if not upload.variants(*need) and not layers.pushed.history(*need):
                        raise InvalidArtifact(f"{kernel[0].key.name} needs {need[0]}.v{need[1]}: push the two together")
                for artifact, verdict in zip(kernel, judge(layers, kernel, rebuilt), strict=True):
                    outcomes[verdict.outcome] += 1
                    drafts = [draft] if verdict.is_needed else drafts
                    if verdict.outcome == "replaced":
                        displaced += _only_in_base(layers, artifact)
            if displaced:
                # Their digests must outlive the file. Alone, this segment changes no answer.
                drafts.insert(0, stack.enter_context(self.draft()))
                write_into(drafts[0].file, copies(displaced))
            with opened_folder(self.folder.parent) as parent:
                os.fsync(parent)
            last = int(files[-1][0].partition(".")[0]) if (files := layers.pushed.files) else 0
            names = [f"{number:010d}.kdx" for number in range(last + 1, last + 1 + len(drafts))]
            for name, each in zip(names, drafts, strict=True):
                os.fchmod(each.file.fileno(), os.fstat(each.file.fileno()).st_mode & 0o444)
                each.name(self.folder / name)
        return outcomes, names

    def _list(self) -> Iterator[Listed]:
        if self.folder.exists():
            for entry in os.scandir(self.folder):
                if _NAME.fullmatch(entry.name):
                    yield entry.name, entry.inode(), entry.stat().st_mtime_ns


def judge(layers: Layers, kernel: list[KernelCallArtifact], rebuilt: bool) -> list[Verdict]:
    """What a push would do with each of a kernel's variants. Raises `conflict` if it would change a published one."""
    name = kernel[0].key[:2]
    intact = [each for each in newest(layers.pushed.history(*name)) if _is_intact(each)]
    served, pushed = _changes(layers.variants(*name), kernel), _changes(intact, kernel)
    for change in served.values():
        if change.breaks(rebuilt):
            other, remedy = ("contract", "") if change.kind == "contract" else ("payload", ", or push with --rebuilt")
            raise Conflict(f"{change}. It is published with another {other}: give it a new version{remedy}")
    words = {"added": "added", "payload": "replaced", "notes": "updated"}
    places = ((each.format, each.arch) for each in kernel)
    return [Verdict(words[served[at].kind] if at in served else "unchanged", at in pushed) for at in places]


def check_base(base: Reader, pushed: Pushed) -> list[str]:
    """Refuse a file that has another build of something pushed, unless a push has had or replaced that build.

    Returns the file's variants that a push overrides.
    """
    overridden = []
    for name in ((target, version) for target, versions in pushed.segments.items() for version in versions):
        if kernel := base.variants(*name):
            history = pushed.history(*name)
            known = {(each.format, each.arch) for each in kernel if any(is_same_build(each, b) for b in history)}
            for change in (change for change in compare(newest(history), kernel) if change.breaks()):
                if (change.format, change.arch) not in known:
                    remedy = (
                        "push it with --rebuilt, " * (change.kind == "payload")
                        + "give it a new version, or leave it out"
                    )
                    raise Conflict(f"{base.name} conflicts with what was pushed: {change}. {remedy.capitalize()}")
                overridden.append(f"{change.kernel} {change.format} {change.arch}")
    return overridden


def open_with_segments(path: Path) -> Layers:
    layers = Layers(Reader.open(path), Segments(path).read())
    check_base(layers.base, layers.pushed)
    return layers


def _changes(old: list[KernelCallArtifact], new: list[KernelCallArtifact]) -> dict[tuple[str, str], Change]:
    """A push takes nothing away: neither a variant that it lacks, nor a signature, nor a derivative."""
    had, given = ({(each.format, each.arch): each for each in kernel} for kernel in (old, new))

    def adds_nothing(change: Change) -> bool:
        if change.kind == "notes" and change.fields.keys() <= {"signatures", "derivatives"}:
            artifact, before = given[change.format, change.arch], had[change.format, change.arch]
            has_derivatives = {*artifact.variant.derivatives} <= {*before.variant.derivatives}
            return has_derivatives and signatures(artifact).items() <= signatures(before).items()
        return change.kind == "removed"

    return {(change.format, change.arch): change for change in compare(old, new) if not adds_nothing(change)}


def _is_intact(artifact: KernelCallArtifact) -> bool:
    """If not, pushing it again mends it."""
    try:
        return bool(artifact.stored())
    except Corrupt:
        return False


def _only_in_base(layers: Layers, artifact: KernelCallArtifact) -> Iterable[KernelCallArtifact]:
    name, place = artifact.key[:2], (artifact.format, artifact.arch)
    if any((each.format, each.arch) == place for each in layers.pushed.history(*name)):
        return []
    return [each for each in layers.base.variants(*name) if (each.format, each.arch) == place]
