"""Timing that is fair to both sides, and a row of results."""

import time
from typing import NamedTuple

import numpy as np


class Timing(float):
    """A median, with the 99th percentile of the same samples. Under 100 samples, that is close to the worst."""

    def __new__(cls, median, p99):
        (timing := super().__new__(cls, median)).p99 = p99
        return timing

    @classmethod
    def of(cls, samples):
        return cls(*np.percentile(samples, [50, 99]))

    def __truediv__(self, by):
        return float(self) / by if isinstance(by, Timing) else Timing(float(self) / by, self.p99 / by)


class Rate(float):
    """A median, with the median and the 99th percentile of one request's time, in microseconds."""

    def __new__(cls, rate, latency):
        (made := super().__new__(cls, rate)).latency = latency
        return made

    def __mul__(self, by):
        return Rate(float(self) * by, self.latency)


class Row(NamedTuple):
    work: str
    ours: float
    peer: str = ""
    theirs: float = 0.0
    unit: str = "µs"
    at_most: float | None = None
    at_least: float | None = None
    number: int | None = None
    """In the table of targets."""

    @property
    def ratio(self):
        return float(self.ours) / float(self.theirs) if self.peer else None

    @property
    def holds(self):
        value = self.ratio or self.ours
        return (self.at_most is None or value <= self.at_most) and (self.at_least is None or value >= self.at_least)

    def __str__(self):
        text = f"{self.number or '':>2} {self.work:<56} {_spell(self.ours):>26} {self.unit:<4}"
        if self.peer:
            text += f" {self.peer:<22} {_spell(self.theirs):>26}  ratio {self.ratio:.3f}"
        if self.at_most or self.at_least:
            target = f"<= {self.at_most:g}" if self.at_most else f">= {self.at_least:g}"
            text += f", target {target}: {'holds' if self.holds else 'MISSED'}"
        return text.rstrip()


def race(sides, calls, rounds=15, after=None, group=None):
    """Each side's microseconds a call. Sides take turns, so that a drifting machine favours none.

    A side is a function that makes as many calls as it is told. A sample is the mean of a `group` of them, by default
    of a round's `calls`. The first round warms up; `after` runs off the clock.
    """
    group, clock, times = group or calls, time.perf_counter, {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, side in sides.items():
            for _ in range(calls // group):
                started = clock()
                side(group)
                times[name].append(clock() - started)
            if after:
                after()
    return {name: Timing.of(np.array(each[calls // group :]) / group * 1e6) for name, each in times.items()}


def repeating(call):
    def side(calls):
        for _ in range(calls):
            call()

    return side


def _spell(value):
    if isinstance(value, Rate):
        return f"{value:,.1f} ({value.latency:,.0f} µs, p99 {value.latency.p99:,.0f})"
    return f"{value:,.2f}" + (f" (p99 {value.p99:,.2f})" if isinstance(value, Timing) else "")
