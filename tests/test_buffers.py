"""Resident buffers and batches, on every backend, local and remote."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import floats, refused

import kerndex


def test_a_buffer_is_read_written_and_sliced(session):
    host = np.arange(12, dtype=np.int16).reshape(4, 3)
    buffer = session.put(host)
    assert (buffer.shape, buffer.dtype, buffer.nbytes, len(buffer)) == ((4, 3), np.int16, 24, 4)
    assert_array_equal(buffer[1:][-2:].numpy(), host[2:])
    assert buffer[3:1].numpy().shape == (0, 3)
    buffer[1:3].write(-host[::2])
    assert_array_equal(buffer, [host[0], -host[0], -host[2], host[3]])
    with refused("argument_mismatch", "float64[4, 3]", "int16[4, 3]"):
        buffer.write(np.zeros((4, 3)))
    with refused("argument_mismatch", "buffer[a:b]"):
        buffer[::2]
    with refused("argument_mismatch", "complex128"):
        session.put(np.zeros(1, complex))
    with refused("argument_mismatch", "not a host array"):
        session.put(buffer)
    for shape, dtype in [(2.5, "f32"), (-1, "f32"), (2, float), (2, np.dtype(">f4"))]:
        with refused("argument_mismatch"):
            session.zeros(shape, dtype)
    assert session.zeros((np.int64(2), 3), buffer.dtype).numpy().tolist() == [[0] * 3] * 2
    assert session.put(np.array(2.5)).numpy() == 2.5


@pytest.mark.parametrize("size", [1 << 20, 8 << 20, (8 << 20) + 1, 29_999_999])
def test_large_buffers_come_back_whole(session, size):
    host = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    assert_array_equal(session.put(host).numpy(), host)


def test_outputs_stay_where_the_inputs_are(session):
    scale = session.kernel("test.scale")
    result = scale(scale(session.put(floats(1, 2)), a=2), a=3)
    assert isinstance(result, kerndex.Buffer)
    assert_array_equal(scale(result, floats(0, 0), a=1), [6, 12])


def test_a_freed_buffer_is_lost_to_its_slices_and_bound_calls(session):
    scale, x = session.kernel("test.scale"), session.put(floats(1, 2))
    part, again = x[1:], scale.bind(x, a=1)
    x.free()
    x.free()
    for use in (x.numpy, part.numpy, again, lambda: scale(x, a=1), lambda: x.write(floats(1, 2))):
        with refused("buffer_lost", "freed"):
            use()


def test_a_buffer_belongs_to_its_own_session(session, server):
    with kerndex.connect(server.url, backend="cpu") as other, refused("argument_mismatch", "x is on cpu at http"):
        session.kernel("test.scale")(other.put(floats(1)), a=1)


def test_a_long_batch_runs_in_order(session):
    saxpy, x = session.kernel("demo.saxpy"), session.put(floats(1, 2))
    with session.batch():
        y = session.put(floats(0, 0))
        for step in range(5000):
            saxpy(x=x, y=y, a=float(step % 7))
        with session.batch():
            doubled = session.kernel("test.scale")(y, a=2)
    assert_array_equal(doubled, 2 * floats(1, 2) * sum(step % 7 for step in range(5000)))


@pytest.mark.parametrize("n", [2, 2_000_000])
def test_host_arrays_in_a_batch_behave_as_outside(session, n):
    saxpy, scale = session.kernel("demo.saxpy"), session.kernel("test.scale")
    x, y, results = np.zeros(n, np.float32), np.zeros(n, np.float32), []
    with session.batch():
        for step in range(6):
            x[:] = step
            results.append(scale(x, a=2))
        for _ in range(3):
            saxpy(x=results[-1], y=y, a=1)
    assert [set(np.unique(result)) for result in results] == [{2 * step} for step in range(6)]
    assert (y == 30).all()


def test_a_host_output_may_be_refilled_inside_a_batch(session):
    saxpy, y = session.kernel("demo.saxpy"), floats(0)
    with session.batch():
        for _ in range(3):
            y[:] = 0
            saxpy(x=floats(1), y=y, a=1)
        y += 10
    assert y == 11


@pytest.mark.parametrize("before", [0, 3, 200])
@pytest.mark.parametrize("mistake", [{"threads": 0}, {"threads": "many"}], ids=["at the launch", "at the call"])
def test_the_first_error_stops_a_batch_and_has_its_index(session, before, mistake):
    saxpy, blocks = session.kernel("demo.saxpy"), session.kernel("test.blocks")
    x, y, hits = session.put(floats(1)), session.put(floats(0)), session.zeros((1, 1, 1), "u32")
    again = saxpy.bind(x=x, y=y, a=1)
    with refused("argument_mismatch", "test.blocks.v1") as caught, session.batch():
        for _ in range(before):
            again()
        blocks(hits, **mistake)
        for _ in range(5000):
            saxpy(x=x, y=y, a=1)
    assert caught.value.index == before
    assert "saxpy" not in str(caught.value)
    assert again().numpy() == before + 1


def test_a_buffer_with_a_default_may_be_left_out(session):
    defaults = session.kernel("test.defaults")
    given = defaults(x=floats(2.5, 2.5), bias=floats(0, 0), y=floats(-1, -1)).tolist()
    assert defaults(n=2).tolist() == defaults(bias=session.zeros(2, "f32")).numpy().tolist() == given == [2.5, 2.5]
    with refused("argument_mismatch", "n is missing"):
        defaults()


def test_a_buffer_may_have_the_shape_of_one_that_takes_any(session):
    alike, x = session.kernel("test.alike"), np.full((1, 1, 1), 7, np.uint8)
    assert alike(x).tolist() == [[[7]]]
    with refused("argument_mismatch", "y has shape (1,), but needs that of x, (1, 1, 1)"):
        alike(x, np.zeros(1, np.uint8))
