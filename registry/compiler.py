"""Runs compilers, and keeps their outputs so that only what changed is compiled again."""

import json
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import xxhash

from kerndex.formats.errors import InvalidArtifact
from kerndex.registry.files import cache_folder, chunks
from kerndex.registry.toolchain import Command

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

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._digests: dict[str, str | None] = {}

    def run(self, command: Command) -> Compiled:
        identity = [str(self._folder), command.words, [os.environ.get(name) for name in _ENVIRONMENT]]
        slot = cache_folder("build") / xxhash.xxh3_128_hexdigest(json.dumps(identity).encode())
        if output := self._current(slot):
            return Compiled(output, reused=True)
        slot.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=slot) as scratch:
            return self._compile(command, slot, Path(scratch))

    def _current(self, slot: Path) -> Path | None:
        try:
            stamp = json.loads((slot / "stamp.json").read_bytes())
        except (OSError, ValueError):
            return None
        output = slot / f"{stamp['output']}.bin"
        for name, digest in stamp["inputs"].items():
            if name not in self._digests:
                self._digests[name] = _digest(self._folder / name)
            if self._digests[name] != digest:
                return None
        return output if _digest(output) == stamp["output"] else None

    def _compile(self, command: Command, slot: Path, scratch: Path) -> Compiled:
        started = scratch.stat().st_ctime_ns
        made, rule = scratch / "output", scratch / "output.d"
        words = [*command.words, "-MD", "-MF", str(rule), "-o", str(made)]
        if "-shared" in words:
            words.append("-Wl,--trace")
        result = subprocess.run(words, cwd=self._folder, stdin=subprocess.DEVNULL, capture_output=True)
        messages = result.stderr.decode(errors="replace").rstrip()
        if result.returncode or not made.exists():
            raise InvalidArtifact(f"{command.source} did not compile:\n$ {shlex.join(command.words)}\n{messages}")

        # The linker names each input, as `path`, `path(member)` or `-lname (path)`. Some were temporary.
        lines = os.fsdecode(result.stdout).splitlines()
        mentioned = {name for line in lines for name in (line, *re.split(r"[()]", line))}
        libraries = [name for name in mentioned if os.path.isfile(self._folder / name)]
        names = {command.source, command.words[0], *_included(rule), *libraries}
        inputs = {name: _digest(self._folder / name) for name in sorted(names)}
        digest = _digest(made)
        output = made.replace(slot / f"{digest}.bin")
        # A file that changed while the compiler ran may have been read before the change: trust nothing then.
        if all(known and (self._folder / name).stat().st_ctime_ns <= started for name, known in inputs.items()):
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


def _included(rule: Path) -> list[str]:
    """The prerequisites in a compiler's make rule. It writes none for an object or for PTX."""
    text = os.fsdecode(rule.read_bytes()) if rule.exists() else ""
    words = re.findall(r"(?:\\[ #]|\S)+", text.replace("\\\n", " ").partition(": ")[2])
    return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]
