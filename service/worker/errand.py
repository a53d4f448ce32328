"""The worker's side of a plain HTTP launch. Its arrays are made here, so that the server needs no numpy."""

from time import perf_counter

from kerndex.formats.dtypes import DTYPES
from kerndex.formats.errors import LimitExceeded
from kerndex.formats.media import MSGPACK
from kerndex.service import bodies, status, wire
from kerndex.service.channel import Channel
from kerndex.service.worker import values
from kerndex.service.worker.workbench import Workbench

_BYTE = DTYPES["u8"]
_UNCOPIED_FROM = 1 << 17


def answer_launch(
    bench: Workbench, control: Channel, name: str, given: str, wanted: str, generation: int, queued: float
) -> list[memoryview]:
    """The frame's body is the request's `args`. `given` and `wanted` are kinds of body."""
    limits, arrived = bench.limits, perf_counter()
    size = control.unread
    body = memoryview(bytearray(size)) if size < _UNCOPIED_FROM else bench.host_array(_BYTE, (size,), zeroed=False).data
    control.read_into(body)
    received = perf_counter()
    bench.follow(generation)
    bench.session.pool.is_shared = True
    kernel = bench.kernel(name)
    loaded = perf_counter()
    sent = bodies.decode_arguments(body, given, limits["elements"], limits["nesting"]) if body else {}
    arguments = {key: values.read_argument(kernel.contract, key, value, given) for key, value in sent.items()}
    if list in map(type, sent.values()):
        values.restore_axes(kernel.contract, arguments, [key for key, value in sent.items() if type(value) is list])
    # Outputs that the request left out are only address space until the kernel writes to them.
    call = kernel.bind(**arguments)
    produced = kernel.contract.name_outputs(call.outputs)
    output_size = values.check_answer_size([array for array in produced.values() if array is not None], wanted, limits)
    bound = perf_counter()
    bench.launch(name, call)
    finished = perf_counter()

    convert = values.to_bytes if wanted == MSGPACK else values.to_lists
    outputs = {
        key: None if array is None else convert(kernel.contract.buffers[key].dtype, array)
        for key, array in produced.items()
    }
    grid, block = call.geometry[:2] if call.geometry else ((0, 0, 0), (0, 0, 0))
    timings = {"queue": queued, "load": loaded - received, "bind": bound - loaded, "run": finished - bound}
    data = {"outputs": outputs, "grid": grid, "block": block, "timings": timings}
    is_long = wanted == MSGPACK and _UNCOPIED_FROM <= output_size < 1 << 32
    answer = [memoryview(each) for each in (bodies.pieces(data) if is_long else [bodies.encode(data, wanted)])]
    if (size := sum(map(len, answer))) > limits["body"] + wire.ENVELOPE:
        raise LimitExceeded(f"the outputs take {size} bytes as text; {wire.limit('body', limits['body'])}")
    bench.slots[status.TRANSFER_SECONDS] += received - arrived + bound - loaded + perf_counter() - finished
    bench.slots[status.BYTES_IN] += len(body)
    bench.slots[status.BYTES_OUT] += size
    return answer
