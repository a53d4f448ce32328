"""The shapes of HTTP requests and answers."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from kerndex.service.wire import DEFAULT_DEADLINE, MAX_DEADLINE

MAX_LOOKUP_KEYS = 4096


class LaunchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    backend: str = Field(description='"cpu", "cuda" or "cuda:N"')
    args: dict[str, Any] = Field({}, description="Scalars and arrays, by the contract's names")
    deadline: float = Field(DEFAULT_DEADLINE, gt=0, le=MAX_DEADLINE, description="Seconds")


class LaunchAnswer(BaseModel):
    outputs: dict[str, Any]
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    timings: dict[str, float] = Field(description="Seconds")


class LookupRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    keys: list[tuple[str, int | str, str]] = Field(description="Each is [target, version, format]")


class ListedKey(BaseModel):
    target: str
    version: int
    format: str


class Listing(BaseModel):
    kernels: list[ListedKey]
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last")


class Worker(BaseModel):
    backend: str
    device: str
    node: str
    pid: int
    state: str


class Workers(BaseModel):
    workers: list[Worker]


class Problem(BaseModel):
    type: str
    title: str
    status: int
    code: str
    detail: str
