"""What `registry.on(...)` and `kerndex.connect(...)` have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import numpy as np

from kerndex.formats.contract import Shape, check_shape
from kerndex.formats.derivatives import choose_derivative
from kerndex.formats.dtypes import BY_ANY_NAME, DTYPES, DType
from kerndex.formats.errors import ArgumentMismatch, Error, InvalidArtifact, about
from kerndex.formats.keys import PIPELINE, Version
from kerndex.formats.variant import Variant
from kerndex.launch import arrays
from kerndex.launch.arrays import HostArray
from kerndex.launch.batches import Batches
from kerndex.launch.binder import Executor, Kernel, make_kernel
from kerndex.launch.buffer import Buffer

Arguments = Mapping[str, Any] | Sequence[Any]
"""One call's: by name, or in a tuple or list."""


class Session(ABC):
    """Kernels and buffers on one device. Any thread may use it."""

    def __init__(self) -> None:
        self._batches = Batches()

    def kernel(self, target: str, version: Version = None) -> Kernel:
        """Load the variant that suits the device best. No version means the latest."""
        return make_kernel(self._executor(target, version), self._batches)

    def derivative(self, target: str, kind: str, wrt: str | Collection[str] | None = None) -> Kernel:
        """Load a kernel's "vjp" or "jvp": one with respect to these inputs, or else to as many as there can be."""
        primal = self._executor(target, None).variant
        link = choose_derivative(primal.key.name, primal.derivatives, kind, [wrt] if isinstance(wrt, str) else wrt)
        if (kernel := self.kernel(link.kernel)).variant.derivative != link:
            raise InvalidArtifact(
                f"{link.primal} lists {link.kernel} as its {kind}, which that kernel does not confirm"
            )
        return kernel

    def pipeline(
        self,
        *,
        args: Sequence[str],
        stages: Sequence[Mapping[str, Any]],
        scratch: Sequence[str] = (),
        bounds: Mapping[str, Mapping[str, int]] | None = None,
        where: Sequence[str] = (),
        target: str = "pipeline",
    ) -> Kernel:
        """Compose a pipeline of the registry's kernels, as a manifest's `[[pipeline]]` does, without storing it."""
        lists = {"args": args, "stages": stages, "scratch": scratch, "where": where}
        record = {name: [*each] if isinstance(each, tuple) else each for name, each in lists.items()}
        fixed = {"target": target, "version": 1, "format": PIPELINE, "entry": PIPELINE, "bounds": bounds or {}}
        with about(f"{target}.v1"):
            return self.compose(Variant({**record, **fixed}))

    def compose(self, variant: Variant) -> Kernel:
        return make_kernel(self._composed(variant), self._batches)

    def put(self, array: Any) -> Buffer:
        """Copy a host array to the device."""
        with about("the array to put"):
            host = arrays.as_host(array)
            dtype = arrays.known_dtype(arrays.layout_of(host))
        return self._create(dtype, host.shape, host)

    def zeros(self, shape: int | Sequence[int], dtype: Any) -> Buffer:
        """A buffer of zeros. `dtype` is a name such as "f32", or a numpy or torch dtype."""
        # np.float32 has a name of its own; a numpy dtype prints as float32, and torch's as torch.float32.
        name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
        if not (element := BY_ANY_NAME.get(name)):
            raise ArgumentMismatch(f"unknown type {name!r}; expected one of: {', '.join(DTYPES)}")
        given = shape if isinstance(shape, Sequence) else [shape]
        extents = check_shape([int(extent) if isinstance(extent, np.integer) else extent for extent in given])
        return self._create(element, extents, None)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Launch without waiting for each. Results are valid once the block ends; an error has `.index`."""
        if self._batches.position() is not None:
            yield
            return
        with self._batching(), self._batches.opened():
            try:
                yield
            except Exception:
                self.synchronize()
                raise
            self.synchronize()

    def map(self, kernel: Kernel | str, calls: Iterable[Arguments], workers: int | None = None) -> Iterator[Any]:
        """Launch once for each of `calls`, and give the results in order. A call that fails gives its `Error`.

        A remote session spreads them over as many `workers` as its server has. A local one runs them in turn.
        """
        if workers is not None and (type(workers) is not int or workers < 1):
            raise ArgumentMismatch(f"workers is {workers!r:.40}, but must be a whole number from 1")
        if not isinstance(kernel, str | Kernel):
            raise ArgumentMismatch(f"map takes a kernel or its name, and not a {type(kernel).__name__}")
        if self._batches.position() is not None:
            raise ArgumentMismatch("map waits for its results, so it cannot be part of a batch")
        return self._map(self.kernel(kernel) if isinstance(kernel, str) else kernel, iter(calls), workers)

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for every launch so far."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _map(self, kernel: Kernel, calls: Iterator[Arguments], workers: int | None) -> Iterator[Any]:
        def run(call: Arguments) -> Any:
            args, kwargs = split_arguments(call)
            return kernel(*args, **kwargs)

        return (outcome_of(run, index, call) for index, call in enumerate(calls))

    def _batching(self) -> AbstractContextManager[object]:
        return nullcontext()

    @abstractmethod
    def _executor(self, target: str, version: Version) -> Executor: ...

    @abstractmethod
    def _composed(self, variant: Variant) -> Executor: ...

    @abstractmethod
    def _create(self, dtype: DType, shape: Shape, contents: HostArray | None) -> Buffer: ...


def split_arguments(call: Arguments) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(call, tuple | list):
        return call, {}
    if isinstance(call, Mapping) and all(isinstance(name, str) for name in call):
        return (), call
    raise ArgumentMismatch(f"a call is a tuple, or a dict whose keys are names; got {call!r:.60}")


def outcome_of(run: Callable[[Any], Any], index: int, call: object) -> Any:
    try:
        return run(call)
    except Error as error:
        error.index = index
        return error.with_traceback(None)  # Its frames would keep the call's arrays.
