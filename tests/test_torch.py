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
