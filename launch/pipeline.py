"""Runs a pipeline: stage by stage the first time, and as one recording when the same call comes again."""

import copy
import struct
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

from kerndex.formats.arguments import ScalarArg
from kerndex.formats.geometry import Geometry
from kerndex.formats.keys import Name
from kerndex.formats.linking import count_launches, link, probe_shapes
from kerndex.formats.stages import Stages, View
from kerndex.formats.variant import Variant
from kerndex.launch.backend import Frozen, Launcher, Replay, Stream
from kerndex.launch.call import Call
from kerndex.launch.execution import LocalExecutor
from kerndex.launch.pool import Block
from kerndex.launch.runtime import Runtime
from kerndex.launch.schedule import Schedule

MAX_RECORDINGS = 64


class PipelineExecutor(LocalExecutor):
    """To the binder it is one kernel, so its arguments are checked, copied and cleared as any other's."""

    def __init__(self, runtime: Runtime, variant: Variant, kernels: Mapping[Name, LocalExecutor], probe: bool) -> None:
        """`probe` tries its shapes at once, as a build has done for one that is stored."""
        stages = cast(Stages, variant.stages)
        inner = {name: each.launches for name, each in kernels.items() if isinstance(each, PipelineExecutor)}
        self.launches: int = count_launches(stages, inner)
        linked = link(variant.contract, stages, {name: each.variant.contract for name, each in kernels.items()})
        if probe:
            probe_shapes(variant.contract, stages, linked)
        self.stages = stages
        self.order = [(stage, kernels[stage.target, stage.version]) for stage, _ in linked]
        super().__init__(runtime, self._with_needs(variant))
        self._recordings: OrderedDict[Hashable, Replay | None] = OrderedDict()
        """None for a call that has come once."""
        self._lock = threading.Lock()
        self.captured: list[Block] = []
        """The scratch of calls that the caller has put in a graph of its own, which may run at any time."""

    def launcher(self, call: Call, stream: Stream) -> tuple[Geometry, Launcher]:
        return self.variant.rule.derive({}), _PipelineLauncher(self, Schedule(self, call, stream), stream)

    def recall(self, key: Hashable) -> tuple[bool, Replay | None]:
        """Whether this call has come before, and its recording."""
        with self._lock:
            if key in self._recordings:
                self._recordings.move_to_end(key)
                return True, self._recordings[key]
        self.remember(key, None)
        return False, None

    def remember(self, key: Hashable, replay: Replay | None) -> None:
        with self._lock:
            self._recordings[key] = replay
            if len(self._recordings) > MAX_RECORDINGS:
                self._recordings.popitem(last=False)

    def _with_needs(self, variant: Variant) -> Variant:
        """With the alignment that this device's stages demand, and the scalars that their plans depend on."""
        align, names = dict(variant.align), set(variant.names)
        for stage, executor in self.order:
            theirs = executor.variant
            for name, given in stage.args.items():
                if isinstance(given, View):
                    if given.buffer.name in variant.contract.buffers and name in theirs.align:
                        align[given.buffer.name] = max(align.get(given.buffer.name, 1), theirs.align[name])
                elif isinstance(given, ScalarArg) and given.dtype.is_integer:
                    is_only_passed = name not in theirs.names and given.dtype == theirs.contract.scalars[name].dtype
                    names |= set() if is_only_passed else {given.name}
        adapted = copy.copy(variant)
        adapted.align, adapted.names = align, frozenset(names)
        return adapted


class _PipelineLauncher:
    def __init__(self, executor: PipelineExecutor, schedule: Schedule, stream: Stream) -> None:
        self._executor, self._schedule, self._stream = executor, schedule, stream
        self._backend, self._pool = executor.runtime.backend, executor.runtime.pool
        # As bytes, since -0.0 equals 0.0, and NaN nothing.
        self._spell = struct.Struct(f"{executor.variant.block.format}Q").pack

    def launch(self, *operands: Any) -> None:
        """The operands are the pipeline's arguments in order, with an address for each buffer."""
        backend, schedule, stream = self._backend, self._schedule, self._stream()
        queue = backend.queue(stream)
        # Work on one queue runs in order, so the next call there may have this scratch while this one still runs.
        block = (
            self._pool.take(schedule.scratch_size, object() if queue is None else queue)
            if schedule.scratch_size
            else None
        )
        scratch = block.address if block else 0
        try:
            if self._pool.is_shared:
                backend.clear(scratch, schedule.scratch_size, stream)
            if queue is not None and schedule.can_record and (replay := self._replay(operands, scratch)):
                replay(stream)
            else:
                schedule.run(operands, scratch, stream)
        finally:
            if block and queue is None:
                self._executor.captured.append(block)
            elif block:
                block.release(queue=queue)

    def freeze(self, operands: Sequence[Any]) -> Frozen:
        return Frozen(self.launch, (*operands,))

    def _replay(self, operands: Sequence[Any], scratch: int) -> Replay | None:
        key = self._schedule, self._spell(*operands, scratch)
        has_come, replay = self._executor.recall(key)
        if has_come and not replay:
            self._executor.remember(key, replay := self._backend.record([*self._schedule.work(operands, scratch)]))
        return replay
