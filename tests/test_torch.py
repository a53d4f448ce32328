"""torch's host tensors, on every backend, local and remote."""

import pytest
from support import refused

torch = pytest.importorskip("torch")


def test_host_tensors_are_arrays_like_any_other(session):
    x, y = torch.arange(6.0), torch.zeros(12)
    session.kernel("demo.saxpy")(x=x, y=y[::2], a=2)
    assert y.tolist() == [0, 0, 2, 0, 4, 0, 6, 0, 8, 0, 10, 0]
    halves = x.reshape(2, 3).to(torch.bfloat16).T
    assert torch.equal(session.kernel("test.copy_bf16")(halves), halves)
    assert session.put(x).numpy().tolist() == x.tolist()


def test_tensors_that_are_not_plain_memory_are_refused(session):
    scale = session.kernel("test.scale")
    for size in (1, 4):
        scale(torch.ones(size), a=1)
        for x in (torch.ones(size).to_sparse(), torch.ones(size, dtype=torch.complex64).conj().imag):
            with refused("argument_mismatch", "not plain memory"):
                scale(x, a=1)
    with refused("argument_mismatch", "x is on meta"):
        scale(torch.ones(4, device="meta"), a=1)


def test_any_change_to_a_familiar_tensor_is_noticed(session):
    saxpy, y = session.kernel("demo.saxpy"), torch.zeros(4)
    for changes, phrase in [
        ({"x": torch.ones(4, dtype=torch.int32)}, "x holds int32"),
        ({"x": torch.ones(2)}, "n = 2"),
        ({"x": torch.ones(4, 1)}, "x has shape (4, 1)"),
        ({"x": torch.ones(4, device="meta")}, "x is on meta"),
        ({"x": torch.ones(4).to_sparse()}, "not plain memory"),
        ({"x": torch._neg_view(torch.ones(4))}, "not plain memory"),
        ({"x": y}, "overlap"),
        ({"x": None}, "x is missing"),
        ({"n": 5}, "n = 5"),
    ]:
        saxpy(x=torch.ones(4), y=y, a=1)
        with refused("argument_mismatch", phrase):
            saxpy(**{"x": torch.ones(4), "y": y, "a": 1} | changes)
    saxpy(x=torch.ones(4), y=y, a=1)
    assert saxpy(x=torch.arange(8.0)[::2], y=y, a=1).tolist() == [10, 12, 14, 16]
