"""A plan: a checked call, made ready to launch. Calls that differ only in addresses and values share one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

from kerndex.formats.geometry import Geometry
from kerndex.launch.backend import Frozen
from kerndex.launch.call import Call


class Operand(NamedTuple):
    """Where one of the values that `Plan.launch` takes comes from."""

    source: Literal["address", "value", "constant"]
    position: int
    """Among the arguments, or among the plan's constants."""


class Plan(ABC):
    call: Call
    geometry: Geometry | None = None
    constants: Sequence[Any]
    launch: Callable[..., object] | None
    """Takes the operands. None if the call needs more than that, such as copies."""

    # The binder fills these in.
    key: Hashable
    matches: Callable[..., bool] | None
    address: Callable[[Any], int]
    """The parts of a `Recogniser`."""
    spans: Sequence[int]
    may_coincide: bool

    def __init__(self, call: Call) -> None:
        self.call, self.constants, self.launch = call, (), None

    @abstractmethod
    def run(self, values: Sequence[Any], addresses: Sequence[int]) -> None:
        """Launch, with whatever copying and clearing that takes. Both lists go by argument position."""

    def freeze(self, values: Sequence[Any], addresses: Sequence[int]) -> Frozen:
        """`run` on these arguments, to be called many times."""
        return Frozen(self.run, (values, addresses))
