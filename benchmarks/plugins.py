"""Imported eagle plugins beside hawk's own runtime, and operators beside torch.library.custom_op."""

import hawk
import numpy as np
import torch
from hawk import Kernel, Mutable, Param, Scalar, Vector
from hawk.diff import vjp
from hawk.math import dot

import kerndex
from benchmarks.harness import LARGE, SMALL, check, timed
from benchmarks.timing import Row, race, repeating
from kerndex.launch import machine


@hawk.kernel
def energy(v: Vector[3], k: Param, out: Mutable[Scalar]):
    out = 0.5 * k * dot(v, v)  # noqa: F841


def run(folder):
    gpu = machine.devices()[0].get("cuda:0")
    targets = {"targets": ("host", "cuda"), "device_arch": gpu.arch} if gpu else {"targets": ("host",)}
    hawk.build([energy, Kernel("energy_vjp", vjp(energy, wrt=("v",)))], folder / "bundle", cache_dir=folder, **targets)
    yield Row(
        "kerndex import, two plugins", 1e3 * timed("import", folder / "bundle", "-o", folder / "e.kdx"), unit="ms"
    )
    registry = kerndex.open(folder / "e.kdx")
    for n, calls in ((SMALL, 2000), (LARGE, 5)):
        yield from beside_hawk(registry, hawk.load(folder / "bundle", "energy"), n, calls)
    for device in ("cpu", *["cuda"] * bool(gpu)):
        yield from beside_custom_op(registry, device)


def beside_hawk(registry, theirs, n, calls):
    ours, v = registry.kernel("eagle.energy", backend="cpu"), np.random.default_rng(0).integers(0, 9, (3, n)) * 1.0
    outs = np.zeros((3, n))
    sides = {
        "ours": repeating(lambda: ours(v=v, k=2.0, out=outs[0])),
        "bound": repeating(ours.bind(v=v, k=2.0, out=outs[1])),
        "hawk": repeating(lambda: hawk.run(theirs, v=v, k=2.0, out=outs[2])),
        "launch": repeating(lambda: theirs.launch(0, n, n)),
    }
    times = race(sides, calls)
    check(outs, [(v * v).sum(0)] * 3)
    yield Row(f"an imported plugin, {n:,} samples", times["ours"], "hawk.run", times["hawk"])
    yield Row(f"an imported plugin, {n:,} samples, bound", times["bound"], "hawk, bound", times["launch"])


def beside_custom_op(registry, device):
    """The peer wraps the same two kernels by hand."""
    forward, backward = (registry.kernel(name, backend=device) for name in ("eagle.energy", "eagle.energy_vjp"))

    @torch.library.custom_op(f"bench::energy_{device}", mutates_args=())
    def by_hand(v: torch.Tensor, k: float) -> torch.Tensor:
        return forward(v=v, k=k, out=v.new_empty(v.shape[1]))

    @torch.library.custom_op(f"bench::energy_vjp_{device}", mutates_args=())
    def pulled(v: torch.Tensor, k: float, bar_out: torch.Tensor) -> torch.Tensor:
        return backward(v=v, k=k, bar_out=bar_out.contiguous(), bar_v=torch.empty_like(v))

    def remember(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.k = inputs[1]

    by_hand.register_autograd(lambda ctx, bar: (pulled(*ctx.saved_tensors, ctx.k, bar), None), setup_context=remember)
    ops = {"ours": registry.torch_op("eagle.energy"), "theirs": by_hand}
    v = torch.ones(3, SMALL, dtype=torch.float64, device=device)
    leaf, seed, wait = v.clone().requires_grad_(), v[0].clone(), torch.cuda.synchronize if device == "cuda" else None
    for work, call, expected in [
        ("a call", lambda op: op(v, 2.0), 3 * seed),
        ("a call and its backward pass", lambda op: torch.autograd.grad(op(leaf, 2.0), leaf, seed)[0], 2 * v),
    ]:
        times = race({name: repeating(lambda op=op, call=call: call(op)) for name, op in ops.items()}, 500, after=wait)
        for op in ops.values():
            check(call(op).cpu(), expected.cpu())
        yield Row(f"an operator on {device}: {work}", times["ours"], "custom_op", times["theirs"])
