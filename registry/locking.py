"""Lock files: which versions a program uses, and the digests of their payloads and terms."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.devices import Device
from kerndex.formats.errors import ArgumentMismatch, Error, Unavailable, Untrusted
from kerndex.formats.keys import Key, split_name
from kerndex.formats.signing import terms_digest
from kerndex.registry.files import open_input, replacing
from kerndex.registry.source import Source
from kerndex.registry.vetting import Vouched

VERSION = 1

Pins = dict[str, dict[str, str]]
"""One kernel's, by "format arch"."""


def write_lock(path: str | os.PathLike[str], kernels: Iterable[list[KernelCallArtifact]]) -> None:
    """A line for each variant, so that a change to one is a change to one line."""

    def spell(kernel: list[KernelCallArtifact]) -> str:
        lines = ",\n".join(f"      {json.dumps(_label(each))}: {json.dumps(_pin(each))}" for each in kernel)
        return f"    {json.dumps(kernel[0].key.name)}: {{\n{lines}\n    }}"

    listed = ",\n".join(map(spell, kernels))
    with replacing(path) as file:
        file.write(f'{{\n  "kerndex_lock": {VERSION},\n  "kernels": {{\n{listed}\n  }}\n}}\n'.encode())


class Locked(Source):
    """Only what is pinned. A variant that was added since is left out, and one that has changed is refused."""

    def __init__(self, source: Source, path: str | os.PathLike[str]) -> None:
        self._source, self._path, self._pins = source, os.fspath(path), _read_lock(path)

    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        keys = {
            Key(target, version, label.partition(" ")[0])
            for target, versions in self._pins.items()
            for version, pins in versions.items()
            for label in pins
        }
        return (key for key in sorted(keys) if key.target.startswith(prefix) and key > (after or ()))

    def withheld(self, target: str, version: int) -> list[KernelCallArtifact]:
        return [each for each in self._source.withheld(target, version) if _label(each) in self._pins[target][version]]

    def none_fits(
        self, kernel: Sequence[KernelCallArtifact], device: Device, rejected: Mapping[KernelCallArtifact, str]
    ) -> Error:
        error = super().none_fits(kernel, device, rejected)
        error.within(f"among what {self._path} pins")
        return error

    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        versions = self._pins.get(target, {})
        number = max(versions, default=None) if version is None else version
        if number is None or number not in versions:
            if found := self._source.variants(target, version):
                raise Untrusted(f"{found[0].key.name} is not in {self._path}; `kerndex lock` pins it")
            return []
        pins = versions[number]
        if not (kernel := [each for each in self._source.variants(target, number) if _label(each) in pins]):
            raise Untrusted(f"{target}.v{number} is pinned in {self._path}, but the registry has none of its variants")
        if changed := [each for each in kernel if _pin(each) != pins[_label(each)]]:
            earlier = {
                _label(each): each
                for each in self._source.replaced(target, number)
                if _pin(each) == pins.get(_label(each))
            }
            if lost := next((each for each in changed if _label(each) not in earlier), None):
                raise Untrusted(self._mismatch(lost, pins[_label(lost)]))
            kernel = [earlier[_label(each)] if each in changed else each for each in kernel]
        return [*map(Vouched, kernel)]

    def _mismatch(self, artifact: KernelCallArtifact, pin: dict[str, str]) -> str:
        if artifact.sha256 == pin["sha256"]:
            return f"{artifact} has the payload that {self._path} pins, but another contract or entry"
        lost = ", which the source does not keep, or not with a signature that is trusted"
        return f"{artifact} has the SHA-256 {artifact.sha256}, but {self._path} pins {pin['sha256']}{lost}"


def _label(artifact: KernelCallArtifact) -> str:
    return f"{artifact.format} {artifact.arch}"


def _pin(artifact: KernelCallArtifact) -> dict[str, str]:
    return {"sha256": artifact.sha256, "terms": terms_digest(artifact)}


def _read_lock(path: str | os.PathLike[str]) -> dict[str, dict[int, Pins]]:
    def refuse(cause: object) -> ArgumentMismatch:
        return ArgumentMismatch(f"{os.fspath(path)} is not a lock file as `kerndex lock` writes it: {cause}")

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # A careless merge leaves both sides, and JSON's readers would take the last without a word.
        if len(result := dict(pairs)) != len(pairs):
            raise refuse(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r:.80} stands twice")
        return result

    with open_input(path) as file:
        try:
            data = json.load(file, object_pairs_hook=table)
        except (ValueError, RecursionError) as error:
            raise refuse(error) from None
    if type(data) is not dict or type(data.get("kerndex_lock")) is not int:
        raise refuse('it has no "kerndex_lock" version')
    if data["kerndex_lock"] > VERSION:
        raise Unavailable(f"{os.fspath(path)} needs a newer kerndex: its version is {data['kerndex_lock']}")
    if type(data.get("kernels")) is not dict:
        raise refuse('it has no table "kernels"')
    found: dict[str, dict[int, Pins]] = {}
    for name, pins in data["kernels"].items():
        target, version = split_name(name)
        if version is None or type(pins) is not dict or not all(map(_is_pin, pins.values())):
            raise refuse(f'{name!r:.80} needs a version, and "sha256" and "terms" for each variant')
        found.setdefault(target, {})[version] = pins
    return found


def _is_pin(pin: object) -> bool:
    return type(pin) is dict and pin.keys() == {"sha256", "terms"}
