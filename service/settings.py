"""What an operator can set for a server. docs/limits.md has the same table of limits."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ByteSize, ConfigDict, Field, GetPydanticSchema, ValidationError

from kerndex.formats.errors import ArgumentMismatch, suggest
from kerndex.registry.remote.routes import check_token

Size = Annotated[int, GetPydanticSchema(lambda _, handler: handler(ByteSize)), Field(gt=0, lt=2**63)]
"""Bytes, or text such as "1GiB"."""
Count = Annotated[int, Field(gt=0, lt=2**31)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]


def _machine_memory() -> int:
    """Within a container, the container's."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().splitlines()[-1].rpartition(":")[2])
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):
                sizes.append(int(Path(f"/sys/fs/cgroup{folder}/memory.max").read_text()))
    return min(sizes)


_MACHINE = _machine_memory()


class Limits(BaseModel):
    """The defaults that follow `memory` keep what they allow from passing it."""

    model_config = ConfigDict(frozen=True, validate_default=True)

    head: Size = 64 << 10
    memory: Annotated[Size, Field(ge=64 << 20)] = _MACHINE * 4 // 5
    allocation: Size = Field(default_factory=lambda earlier: earlier["memory"] * 2 // 5)
    resident: Size = Field(default_factory=lambda earlier: earlier["memory"] * 2 // 5)
    gpu_resident: Size = 1 << 40
    body: Size = Field(default_factory=lambda earlier: min(256 << 20, earlier["memory"] // 8))
    buffered: Size = Field(default_factory=lambda earlier: max(earlier["body"], min(2 << 30, _MACHINE // 8)))
    elements: Count = Field(default_factory=lambda earlier: min(1 << 24, earlier["memory"] // 256))
    nesting: Annotated[int, Field(gt=0, le=64)] = 32
    keys: Count = 4096
    push: Size = 16 << 30
    sockets: Count = 10_000
    connections: Count = 128
    queue: Annotated[int, Field(ge=0)] = 1024
    slow: Seconds = 30
    idle: Seconds = 86_400
    drain: Seconds = 30


def parse_limits(words: Iterable[str]) -> Limits:
    """Each word is NAME=VALUE, or several of those with commas between."""
    given = {}
    for word in filter(str.strip, ",".join(words).split(",")):
        name, equals, value = (part.strip() for part in word.partition("="))
        if name.replace("-", "_") not in Limits.model_fields:
            raise ArgumentMismatch(f"there is no limit {name!r}; {suggest(name, Limits.model_fields)}")
        if not equals:
            raise ArgumentMismatch(f"the limit {name} needs a value, as in body=1GiB or queue=100")
        given[name.replace("-", "_")] = value
    try:
        limits = Limits.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise ArgumentMismatch(f"the limit {name} cannot be {given[name]!r}: {problem['msg'].lower()}") from None
    if limits.buffered < limits.body:
        raise ArgumentMismatch(f"the limit buffered is {limits.buffered}, less than one body of {limits.body}")
    return limits


def tokens() -> tuple[str, str]:
    """The one for all requests, and the one for pushes. Either may be empty."""
    token, publish_token = (os.environ.get(name, "").strip() for name in ("KERNDEX_TOKEN", "KERNDEX_PUBLISH_TOKEN"))
    check_token(token, "KERNDEX_TOKEN")
    check_token(publish_token, "KERNDEX_PUBLISH_TOKEN")
    return token, publish_token


class Settings(NamedTuple):
    limits: Limits
    workers: int | None = None
    """For each device's HTTP launches; on Ray, the most actors for each backend."""
    spares: int | None = None
    confined: bool = True
    readable: tuple[str, ...] = ()
    """What confined workers may read, beside the system's libraries."""
    passed: tuple[str, ...] = ()
    """The variables that workers get, beside those that they need."""
    trusted: frozenset[str] = frozenset()
    """Public keys. With any, only what one of them has signed is served, launched or taken in."""
    processes: int = 1
    """That answer HTTP."""
    ray: str | None = None
    """A cluster's address."""
    is_direct: bool = False
    """Whether connections go straight to a cluster's nodes."""
