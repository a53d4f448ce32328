"""Keys, formats and the ways that users spell them."""

import re
from typing import NamedTuple

from kerndex.formats.dtypes import U32_MAX
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, Unavailable, suggest

PIPELINE = "pipeline"
FORMATS = (
    "cpu_object",
    "cuda_ptx",
    "cuda_cubin",
    "vulkan_spirv",
    "metal_msl",
    "webgpu_wgsl",
    "webassembly_module",
    PIPELINE,
)
DEFAULT_FORMATS = {
    "cpu": "cpu_object",
    "cuda": "cuda_ptx",
    "vulkan": "vulkan_spirv",
    "metal": "metal_msl",
    "webgpu": "webgpu_wgsl",
    "wasm": "webassembly_module",
}

Name = tuple[str, int]
"""A kernel's target and version."""
Version = int | str | None
"""A number, or the latest: None or "latest"."""

_TARGET = re.compile(r"[A-Za-z0-9._-]{1,255}")
_OUTSIDE_FORMAT = re.compile(r"[a-z][a-z0-9_]{0,22}\.[a-z0-9_]{1,24}")
"""One that another package has made up. The dot keeps a slip in one of ours from passing as such."""
_BACKEND = re.compile(r"[a-z][a-z0-9_-]{0,31}")
_KEY = re.compile(r"([^/]+)/([0-9]{1,10})/([^/]+)")
_VERSION = re.compile(r"v?([0-9]{1,18})")
_VERSIONED = re.compile(r"(.*)\.v([0-9]+)")


class Key(NamedTuple):
    target: str
    version: int
    format: str

    @property
    def name(self) -> str:
        return f"{self.target}.v{self.version}"

    def __str__(self) -> str:
        return f"{self.target}/{self.version}/{self.format}"

    @classmethod
    def parse(cls, text: str) -> "Key":
        if not (match := _KEY.fullmatch(text)):
            raise ArgumentMismatch(f"{text!r:.80} is not a key: expected target/version/format")
        return cls(match[1], int(match[2]), match[3])

    def check(self) -> None:
        if not is_target(self.target):
            raise InvalidArtifact(
                f"target {self.target!r:.80} must be 1 to 255 ASCII letters, digits, '.', '_' or '-', "
                "not dots alone, and must not end in '.v<digits>'"
            )
        if not 1 <= self.version <= U32_MAX:
            raise InvalidArtifact(f"version {self.version} is not between 1 and {U32_MAX}")
        check_format(self.format)


def check_format(text: str) -> None:
    if text not in FORMATS and not _OUTSIDE_FORMAT.fullmatch(text):
        raise InvalidArtifact(f"unknown format {text!r:.60}; {suggest(text, FORMATS)}")


def is_target(text: str) -> bool:
    # "." and ".." would not survive as segments of a URL.
    return bool(_TARGET.fullmatch(text) and text.strip(".") and not _VERSIONED.fullmatch(text))


def split_name(target: str, version: Version = None) -> tuple[str, int | None]:
    """Read `("demo.saxpy", 1)` or `"demo.saxpy.v1"`. A version of None is the latest."""
    if not isinstance(target, str):
        raise ArgumentMismatch(f"a target is a string, not {target!r:.60}")
    number = _version_number(version)
    if not (match := _VERSIONED.fullmatch(target)):
        return target, number
    spelled = _version_number(match[2])
    if number not in (None, spelled):
        raise ArgumentMismatch(f"{target} names version {spelled}, but version {number} was asked for")
    return match[1], spelled


def parse_versioned(text: str) -> tuple[str, int]:
    """One kernel's name in another's record, where "the latest" would let its meaning change."""
    if not (match := _VERSIONED.fullmatch(text)) or len(match[2]) > 10:
        raise InvalidArtifact(f"{text!r:.300} needs a version, as in demo.scale.v1")
    Key(match[1], int(match[2]), PIPELINE).check()
    return match[1], int(match[2])


def _version_number(version: object) -> int | None:
    if version is None or version == "latest":
        return None
    if match := _VERSION.fullmatch(str(version)):
        return int(match[1])
    raise ArgumentMismatch(f"a version is a whole number or 'latest', not {version!r:.60}")


def parse_format(text: str) -> str:
    """A format, given by its name or by the kind of backend whose default it is."""
    if text in FORMATS or (isinstance(text, str) and _OUTSIDE_FORMAT.fullmatch(text)):
        return text
    if text in DEFAULT_FORMATS:
        return DEFAULT_FORMATS[text]
    raise ArgumentMismatch(f"unknown format {text!r:.60}; {suggest(text, FORMATS)}")


def is_backend(kind: object) -> bool:
    return isinstance(kind, str) and bool(_BACKEND.fullmatch(kind))


def split_backend(name: str) -> tuple[str, int]:
    """Read "cpu", "cuda" or "cuda:1" as a kind of backend and a device's number. It need not exist."""
    kind, colon, index = name.partition(":") if isinstance(name, str) else ("", "", "")
    if not is_backend(kind) or (colon and (kind == "cpu" or not re.fullmatch("[0-9]{1,2}", index))):
        raise Unavailable(f"there is no backend {name!r:.60}; a name is in lower case, such as cpu, cuda or cuda:1")
    return kind, int(index or 0)
