"""Slopes by central differences, each with a bound on its error."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kerndex.launch.arrays import HostArray

_STEPS = 6
_SMALLEST_SCALE = 2.0**-6
"""A step goes by the size of its element, but an element may be 0."""


class Slope(NamedTuple):
    value: HostArray
    error: HostArray
    """NaN where nothing is known."""


def steps(epsilon: float) -> HostArray:
    """Powers of two, which move a float exactly: from where curvature spoils a difference to where rounding does."""
    bits = -np.log2(epsilon)
    first = max(round(bits / 6), 1)
    return np.asarray(2.0 ** -(first + max(round(bits / 3 / (_STEPS - 1)), 1) * np.arange(_STEPS)))


def direction(x: HostArray, ends: tuple[float | None, float | None], largest: float, seed: int) -> HostArray:
    """A random one, of few enough bits to be exact in any type. It is 0 where the largest step would leave `ends`."""
    low, high = ends
    generator, sizes = np.random.default_rng(seed), np.maximum(abs(x), 0 if low and low > 0 else _SMALLEST_SCALE)
    chosen = generator.choice([-1, -0.75, -0.5, 0.5, 0.75, 1], x.shape) * 2.0 ** np.floor(np.log2(sizes))
    reach = largest * abs(chosen)
    is_outside = (x - reach < (-np.inf if low is None else low)) | (x + reach > (np.inf if high is None else high))
    return np.where(is_outside, 0, chosen)


def slope(function: Callable[[float], HostArray], middle: HostArray, epsilon: float) -> Slope:
    """Of `function` at 0, where it is `middle`. No one step suits every element, so each takes its best."""
    sizes = steps(epsilon)[:, None]
    above, below = (np.array([function(sign * step) for step in sizes[:, 0]]) for sign in (1, -1))
    slopes, bends = (above - below) / (2 * sizes), (above - 2 * middle + below) / sizes
    ratio, apart = sizes[0] / sizes[1], abs(np.diff(slopes, axis=0))
    # A smooth function's bend shrinks with the step. What does not is a kink, where either side's slope is right.
    kinks = abs(bends[1:-1] - ratio * bends[2:]) / (ratio - 1)
    rounding = epsilon * (abs(above) + abs(below))[1:-1] / (2 * sizes[1:-1])
    values, errors = slopes[1:-1], apart[:-1] + apart[1:] + kinks + rounding
    # By relative error, since steps that are too small to change anything agree perfectly on 0.
    best = np.argmin(np.nan_to_num(errors / abs(values), nan=np.inf, posinf=np.inf), axis=0)[None]
    return Slope(*(np.take_along_axis(each, best, 0)[0] for each in (values, errors)))
