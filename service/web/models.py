"""The shapes of HTTP answers."""

from typing import Any

from pydantic import BaseModel, Field


class LaunchAnswer(BaseModel):
    outputs: dict[str, Any]
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    timings: dict[str, float] = Field(description="Seconds")


class ListedKey(BaseModel):
    target: str
    version: int
    format: str


class Listing(BaseModel):
    kernels: list[ListedKey]
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last")


class Records(BaseModel):
    artifacts: list[dict[str, Any]]
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last")


class Plan(BaseModel):
    needed: list[bool]


class Pushed(BaseModel):
    added: int
    replaced: int
    updated: int = Field(description="Variants that were new only in what no launch depends on, such as a doc")
    unchanged: int


class Worker(BaseModel):
    backend: str
    index: int = Field(description="Its device's number, as in cuda:1")
    device: str
    node: str = Field(description="The machine's name; on Ray, the node's id")
    pid: int
    state: str


class Workers(BaseModel):
    workers: list[Worker]
    capacity: dict[str, int] = Field(description="For each backend, how many HTTP launches run at once")


class Problem(BaseModel):
    type: str
    title: str
    status: int
    code: str
    detail: str
