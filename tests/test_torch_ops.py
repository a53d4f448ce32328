"""Kernels as PyTorch operators: under autograd, torch.func, torch.compile and CUDA graphs."""

import itertools
import subprocess
import sys

import pytest
from catalogue import waves
from support import needs_gpu, refused

import kerndex
from kerndex.registry.toolchain import find_nvcc

torch = pytest.importorskip("torch")

DTYPES = {"f64": torch.float64, "f32": torch.float32}


@pytest.fixture(scope="module")
def waving(tmp_path_factory):
    path, formats = tmp_path_factory.mktemp("waves") / "waves.kdx", ["cpu_object", *["cuda_ptx"] * bool(find_nvcc())]
    kerndex.build([kernel for precision in DTYPES for kernel in waves(precision, formats=formats)], path)
    return kerndex.open(path)


@pytest.fixture(autouse=True)
def _own_state(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    torch.manual_seed(0)
    torch.compiler.reset()


def leaves(device, precision, *shapes):
    return [torch.randn(shape, dtype=DTYPES[precision], device=device, requires_grad=True) for shape in shapes]


def in_torch(x, z, a):
    return a * x.sin(), z + x.relu()


def loss_of(wave):
    def loss(x, z, a):
        y, total = wave(x=2 * x, z=z, a=a)
        return (y * total).sum() + y.sum()

    return loss


def test_autograd_takes_the_vjp_and_the_jvp(waving, backend, precision):
    wave, given = waving.torch_op(f"{precision}.wave"), leaves(backend, precision, 100, 100, ())
    before = [each.detach().clone() for each in given]
    ours, theirs = (loss_of(each)(*given) for each in (wave, in_torch))
    torch.testing.assert_close([ours, torch.autograd.grad(ours, given)], [theirs, torch.autograd.grad(theirs, given)])
    torch.testing.assert_close(given, before, rtol=0, atol=0)

    tangents = (*map(torch.randn_like, before),)
    expected = torch.func.jvp(loss_of(in_torch), (*before,), tangents)
    torch.testing.assert_close(torch.func.jvp(loss_of(wave), (*before,), tangents), expected)
    with torch.autograd.forward_ad.dual_level():
        duals = map(torch.autograd.forward_ad.make_dual, before, tangents)
        torch.testing.assert_close((*torch.autograd.forward_ad.unpack_dual(loss_of(wave)(*duals)),), expected)
    torch.testing.assert_close(*(torch.func.grad(loss_of(each))(*before) for each in (wave, in_torch)))


def test_torchs_own_checks_pass(waving, backend):
    wave, (x, z, a) = waving.torch_op("f64.wave"), leaves(backend, "f64", 7, 7, ())
    assert torch.autograd.gradcheck(lambda x, z, a: wave(x, z, a=a), (x, z, a), check_forward_ad=True)
    assert torch.autograd.gradcheck(lambda x: wave(x, z.detach(), a=2)[1], x, check_forward_ad=True)
    torch.library.opcheck(wave.overload, (x, z, None, 2.0))


def test_compiled_code_gives_the_same_for_any_size(waving, backend, precision):
    ours = torch.compile(loss_of(waving.torch_op(f"{precision}.wave")), fullgraph=True, dynamic=True)
    for turn, n in enumerate((10, 33, 1000)):
        given = leaves(backend, precision, n, n)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = [function(*given, 1.5) for function in (ours, loss_of(in_torch))]
        torch.testing.assert_close(
            *([each, torch.autograd.grad(each, given)] for each in results), rtol=1e-4, atol=1e-4
        )


def test_imported_plugins_are_operators(eagle_path, backend, precision):
    registry, (v, m, k, t, u) = kerndex.open(eagle_path), leaves(backend, precision, (3, 70), 70, (), 4, (4, 3))
    energy, tables, centred, squares = (
        registry.torch_op(f"{precision}.{name}") for name in ("energy", "tables", "centred", "squares")
    )
    mask, i, u = m.detach() > 1, torch.arange(70, device=backend) % 4, u.detach()

    def ours(v, m, k, t):
        return squares(x=centred(x=tables(x=energy(v=v, m=m, k=k, terminated=mask), i=i, t=t, u=u), a=k), k=0.5)

    def theirs(v, m, k, t):
        y = (0.5 * k * m.sin() * (v * v).sum(0) * ~mask) * t[i] + u[i, 1]
        return (0.5 * (k * y - (y * y).mean()) ** 2).sum()[None]

    functions = theirs, ours, torch.compile(ours, fullgraph=True, backend="aot_eager")
    expected, *found = ([y := function(v, m, k, t), torch.autograd.grad(y, (v, m, k, t))] for function in functions)
    torch.testing.assert_close(found, [expected] * 2, rtol=2e-4, atol=2e-3)


def test_a_gradient_that_no_derivative_gives_is_an_error_and_never_zero(registry, waving, eagle_path):
    (x,), wave = leaves("cpu", "f32", 4), waving.torch_op("f32.wave")
    with refused("not_found", "test.scale.v1 has no vjp with respect to x"):
        registry.torch_op("test.scale")(x, a=2).sum().backward()
    with refused("not_found", "has no jvp"):
        torch.func.jvp(lambda x: registry.torch_op("test.scale")(x, a=2), (x,), (x,))
    (slope,) = torch.autograd.grad(wave(x, x.detach(), a=1)[0].sum(), x, create_graph=True)
    with refused("not_found", "f32.wave_vjp_right.v1 has no vjp"):
        slope.sum().backward()

    def tangent(x):
        return torch.func.jvp(lambda x: wave(x, torch.zeros(4), a=1)[0], (x,), (torch.ones(4),))[1]

    with refused("not_found", "f32.wave_jvp_right.v1 has no jvp"):
        torch.func.jvp(tangent, (x.detach(),), (torch.ones(4),))
    with refused("not_found", "with respect to k", "is for x"):
        kerndex.open(eagle_path).torch_op("f32.squares")(x.detach(), x[0]).backward()


def test_forward_mode_keeps_its_tangents_when_compiled(waving):
    wave, forward, x = waving.torch_op("f64.wave"), torch.autograd.forward_ad, torch.ones(3, dtype=torch.float64)

    def tangent(x):
        with forward.dual_level():
            dual = forward.make_dual(x, 2 * x)
            return forward.unpack_dual(wave(dual, x, a=1.0)[0] + dual).tangent

    torch.testing.assert_close(torch.compile(tangent, backend="aot_eager")(x), 2 * x.cos() + 2)


def test_one_graph_serves_sizes_in_any_order(registry):
    compiled = torch.compile(registry.torch_op("demo.matmul"), backend="aot_eager", fullgraph=True, dynamic=True)
    for turn, (m, k, n) in enumerate(itertools.permutations((3, 5, 7))):
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert compiled(torch.ones(m, k), torch.ones(k, n)).shape == (m, n)


def test_no_argument_is_cast(waving):
    wave, x = waving.torch_op("f64.wave"), torch.ones(3, dtype=torch.float64)
    for changes, phrase in [
        ({"n": torch.tensor(3.5)}, "n is 3.5"),
        ({"n": 3.0}, "n is 3.0"),
        ({"z": [1]}, "z is a list"),
    ]:
        with refused("argument_mismatch", "f64.wave.v1", phrase):
            wave(**{"x": x, "z": x, "a": 1.0} | changes)


def test_an_input_that_changes_before_the_backward_pass_is_noticed(waving):
    x = leaves("cpu", "f32", 4)[0] * 1
    y, _ = waving.torch_op("f32.wave")(x, torch.zeros(4), a=1)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_shapes_come_from_the_contract(registry, backend):
    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=backend)

    matmul, scale = registry.torch_op("demo.matmul"), registry.torch_op("test.scale")
    assert matmul(ones(5, 2).T, ones(1, 1).expand(5, 3)).tolist() == [[5] * 3] * 2
    assert matmul(*(torch.empty(shape, device="meta") for shape in [(2, 5), (5, 3)])).shape == (2, 3)
    assert registry.torch_op("demo.sum")(ones(1000)).tolist() == [1000]
    assert registry.torch_op("test.pairs")(ones(6), 3, 2).tolist() == [2] * 3
    assert [each.item() for each in registry.torch_op("test.min_max")(ones(3, dtype=torch.int32))] == [1, 1]
    assert registry.torch_op("test.add_bias")(ones(2)).shape == (2,)
    assert registry.torch_op("test.keywords")(self=ones(1), plan=3).tolist() == [3]
    assert registry.torch_op("test.address")(ones(9, dtype=torch.uint8)[1:])[0].item() % 64 == 0
    assert registry.torch_op("test.count_up")(by=3, device=backend).device.type == backend
    assert scale(ones(0), a=1).shape == (0,)
    assert registry.torch_op("test.scale") is scale
    for call, phrase in [
        (lambda: matmul(ones(2, 5), ones(4, 3)), "demo.matmul.v1: b has shape (4, 3), but k = 5"),
        (lambda: scale(ones(2, dtype=torch.float64), a=1), "x holds float64"),
        (lambda: scale(ones(2)), "a is missing"),
        (lambda: scale(ones(2), a=ones(2)), "a is a scalar, but has the shape (2,)"),
        (lambda: scale(ones(2), a=1, y=ones(2)), "y is an output"),
        (lambda: scale(ones(2), a=1, x=ones(2)), "both by position and by name"),
        (lambda: scale(ones(2), 2, 1, 1), "it takes 3 arguments"),
        (lambda: registry.torch_op("test.leave"), "writes no buffer"),
    ]:
        with refused("argument_mismatch", phrase):
            call()


def test_one_name_in_two_registries_is_two_operators(waving, tmp_path):
    kerndex.build(waves("f32", ["scalar"], ["cpu_object"]), tmp_path / "other.kdx")
    x, z, a = leaves("cpu", "f32", 3, 3, ())
    right, wrong = (
        each.torch_op("f32.wave")(x, z, a=a)[0].sum() for each in (waving, kerndex.open(tmp_path / "other.kdx"))
    )
    assert torch.autograd.grad(right, a)[0] == -torch.autograd.grad(wrong, a)[0]


@needs_gpu
def test_forward_and_backward_in_a_cuda_graph(waving, eagle_path, precision):
    wave, centred = waving.torch_op(f"{precision}.wave"), kerndex.open(eagle_path).torch_op(f"{precision}.centred")

    def ours(x, z):
        return loss_of(wave)(centred(x, 0.5), z, 1.5)

    def theirs(x, z):
        return loss_of(in_torch)(0.5 * x - (x * x).mean(), z, 1.5)

    graphed = torch.cuda.make_graphed_callables(ours, (*leaves("cuda", precision, 500, 500),))
    for function in (graphed, torch.compile(ours, fullgraph=True, mode="reduce-overhead")):
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            given = leaves("cuda", precision, 500, 500)
            found, expected = ([y := each(*given), torch.autograd.grad(y, given)] for each in (function, theirs))
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@needs_gpu
def test_a_first_call_can_be_captured_and_devices_do_not_mix(registry):
    scale, x = registry.torch_op("test.scale_static"), torch.ones(8, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = scale(x)
    x.fill_(6)
    graph.replay()
    assert y.tolist() == [3] * 8
    with refused("argument_mismatch", "y is on cpu, but the call is on cuda:0"):
        registry.torch_op("demo.saxpy")(x, torch.ones(8), a=1)


def test_torch_stays_optional(registry_path):
    script = f"""
import sys, kerndex, numpy
registry = kerndex.open({str(registry_path)!r})
registry.kernel("demo.sum", backend="cpu")(numpy.ones(1, "f4"))
assert "torch" not in sys.modules
sys.modules["torch"] = None
registry.torch_op("demo.sum")
"""
    assert (
        "Unavailable: an operator needs PyTorch"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
