"""Runs compilers, and keeps their outputs so that only what changed is compiled again."""

import json
import os
import re
import shlex
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import xxhash

from kerndex.formats.errors import InvalidArtifact
from kerndex.registry.files import cache_folder, chunks
from kerndex.registry.toolchain import Command

_RULE = "kerndex-output"
_ENVIRONMENT = (
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"),
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"),
)


class Compiled(NamedTuple):
    path: Path
    reused: bool
    messages: str = ""


class Compiler:
    """Serves one build, from any number of threads.

    Each command has a slot in the cache: its last output, and a stamp with the digests of that output and of
    every file that the compiler read. Contents decide, never times.
    """

    def __init__(self) -> None:
        self._digests: dict[Path, str | None] = {}

    def run(self, command: Command) -> Compiled:
        identity = [str(command.folder), command.words, [os.environ.get(name) for name in _ENVIRONMENT]]
        slot = cache_folder("build") / xxhash.xxh3_128_hexdigest(json.dumps(identity).encode())
        if output := self._current(command, slot):
            return Compiled(output, reused=True)
        slot.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=slot) as scratch:
            return self._compile(command, slot, Path(scratch))

    def _current(self, command: Command, slot: Path) -> Path | None:
        try:
            stamp = json.loads((slot / "stamp.json").read_bytes())
        except (OSError, ValueError):
            return None
        output = slot / f"{stamp['output']}.bin"
        for name, digest in stamp["inputs"].items():
            if (path := command.folder / name) not in self._digests:
                self._digests[path] = _digest(path)
            if self._digests[path] != digest:
                return None
        return output if _digest(output) == stamp["output"] else None

    def _compile(self, command: Command, slot: Path, scratch: Path) -> Compiled:
        started = scratch.stat().st_ctime_ns
        made = scratch / "output"
        # To a pipe, because the rule of each source among the flags would overwrite a file.
        words = [*command.words, "-MD", "-MT", _RULE, "-MF", "/dev/stdout", "-o", str(made)]
        if "-shared" in words:
            words.append("-Wl,--trace")
        result = subprocess.run(words, cwd=command.folder, stdin=subprocess.DEVNULL, capture_output=True)
        messages = result.stderr.decode(errors="replace").rstrip()
        if result.returncode or not made.exists():
            messages = messages or "It made nothing, and did not say why. Has the file the suffix of its language?"
            raise InvalidArtifact(f"{command.source} did not compile:\n$ {shlex.join(command.words)}\n{messages}")

        needed, possible = _inputs(command, os.fsdecode(result.stdout))
        needed |= {name for name in possible if os.path.isfile(command.folder / name)}
        inputs = {name: _digest(command.folder / name) for name in sorted(needed | _shadows(command, needed))}
        digest = _digest(made)
        output = made.replace(slot / f"{digest}.bin")
        # A file that changed while the compiler ran may have been read before the change: trust nothing then.
        present = needed | {name for name, known in inputs.items() if known}
        if all(inputs[name] and (command.folder / name).stat().st_ctime_ns <= started for name in present):
            (scratch / "stamp").write_text(json.dumps({"output": digest, "inputs": inputs}))
            (scratch / "stamp").replace(slot / "stamp.json")
        for older in set(slot.glob("*.bin")) - {output}:
            older.unlink(missing_ok=True)
        return Compiled(output, reused=False, messages=messages)


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    digest = xxhash.xxh3_128()
    for chunk in chunks(path):
        digest.update(chunk)
    return digest.hexdigest()


def _inputs(command: Command, report: str) -> tuple[set[str], set[str]]:
    """The files that the compiler read, by its make rules; and other words that it may have read as files."""
    needed, possible = {command.source, command.words[0]}, {word.removeprefix("@") for word in command.words}
    for line in report.replace("\\\n", " ").splitlines():
        if line.startswith(_RULE):
            words = re.findall(r"(?:\\[ #]|\S)+", line.partition(":")[2])
            needed.update(re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words)
        else:
            # The linker names each input as `path`, `path(member)` or `-lname (path)`. Some were temporary.
            possible.update([line, *re.split(r"[()]", line)])
    return needed, possible


def _shadows(command: Command, included: set[str]) -> set[str]:
    """Where a new header would be found before one that was used."""
    joined = (word + following if word == "-I" else word for word, following in pairwise([*command.words, ""]))
    folders = {os.path.dirname(command.source), *(word[2:] for word in joined if word.startswith("-I"))}
    headers = [Path(name) for name in included if Path(name).suffix.startswith((".h", ".cuh", ".inc"))]
    tails = {header.name for header in headers}
    tails |= {str(header.relative_to(f)) for header in headers for f in folders if f and header.is_relative_to(f)}
    return {os.path.join(folder, tail) for folder in folders for tail in tails}
