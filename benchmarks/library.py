"""Each op of the standard library beside PyTorch, on the same device and the same large tensors."""

import os
import time
from functools import partial

import torch
import torch.nn.functional as F

import kerndex
from benchmarks.timing import Row, race

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIDE = 8192 if DEVICE == "cuda" else 4096
aten = torch.ops.aten


def run(folder):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    kerndex.build("std", folder / "std.kdx", formats=[] if DEVICE == "cuda" else ["cpu_object"])
    session = kerndex.open(folder / "std.kdx").on(DEVICE)
    torch.manual_seed(0)
    for is_memory_bound, ops in ((True, memory_bound()), (False, compute_bound())):
        for label, arguments, peer in ops:
            if label.split(",")[0] in os.environ.get("OPS", label.split(",")[0]).split():
                yield compare(label, session.kernel(f"std.{label.split(',')[0]}"), arguments, peer, is_memory_bound)


def compare(label, kernel, arguments, peer, is_memory_bound):
    """PyTorch writes into a given tensor wherever it can, and else reuses its memory from call to call."""
    ours = partial(kernel, **arguments)
    result = ours()
    ours = partial(ours, **{kernel.contract.outputs[0].name: result})
    theirs = partial(peer, torch.empty_like(result))
    torch.testing.assert_close(result, theirs().reshape(result.shape), rtol=1e-3, atol=2e-2)

    def side(call):
        def calls(count):
            for _ in range(count):
                call()
            if DEVICE == "cuda":
                torch.cuda.synchronize()

        return calls

    times = race({"ours": side(ours), "theirs": side(theirs)}, 10 if DEVICE == "cuda" else 4, 9, after=rest)
    return Row(label, times["ours"], "PyTorch", times["theirs"], at_most=1.0 if is_memory_bound else None)


def rest():
    """PyTorch's threads spin for a while after a call, on the cores that the other side is about to need."""
    time.sleep(0.03 * (DEVICE == "cpu"))


def normal(*shape):
    return torch.randn(*shape, device=DEVICE)


def memory_bound():
    x, b, row = normal(SIDE * SIDE), normal(SIDE * SIDE), normal(SIDE)
    positive, square = x.abs() + 0.1, x.view(SIDE, SIDE)
    for name in ("add", "sub", "mul", "div", "pow"):
        yield name, {"a": positive, "b": b}, lambda y, name=name: getattr(torch, name)(positive, b, out=y)
    for name in ("neg", "abs", "sqrt", "exp", "log", "erf", "floor", "ceil", "round", "sigmoid", "tanh"):
        given = positive if name in ("sqrt", "log") else x
        yield name, {"x": given}, lambda y, name=name, given=given: getattr(torch, name)(given, out=y)
    yield "clip", {"x": x, "low": -1.0, "high": 1.0}, lambda y: torch.clip(x, -1, 1, out=y)
    yield "relu", {"x": x}, lambda y: torch.clamp_min(x, 0, out=y)
    yield "leaky_relu", {"x": x, "slope": 0.1}, lambda y: aten.leaky_relu.out(x, 0.1, out=y)
    for name in ("gelu", "silu", "hard_swish"):
        yield name, {"x": x}, lambda y, name=name: getattr(aten, name.replace("_", "")).out(x, out=y)
    yield "softmax", {"x": square}, lambda y: torch.softmax(square, 1, out=y)
    yield "log_softmax", {"x": square}, lambda y: torch.log_softmax(square, 1, out=y)
    scaled = {"x": square, "weight": row, "eps": 1e-5}
    yield "layer_norm", {**scaled, "bias": row}, lambda y: F.layer_norm(square, [SIDE], row, row)
    yield "rms_norm", scaled, lambda y: F.rms_norm(square, [SIDE], row, 1e-5)
    for name, peer in (("sum", torch.sum), ("mean", torch.mean), ("max", torch.amax), ("min", torch.amin)):
        for axis, shape in (("rows", (SIDE, SIDE, 1)), ("columns", (1, SIDE, SIDE)), ("all", (1, SIDE * SIDE, 1))):
            cube = x.view(shape)
            yield f"{name}, of {axis}", {"x": cube}, lambda y, peer=peer, cube=cube: peer(cube, 1, out=y)
    yield "transpose", {"x": square}, lambda y: y.copy_(square.T)
    yield "concat", {"a": square, "b": b.view(SIDE, SIDE)}, lambda y: torch.cat([square, b.view(SIDE, SIDE)], 1, out=y)
    table, ids = x.view(-1, 1024), torch.randint(SIDE * SIDE // 1024, [SIDE * SIDE // 1024], device=DEVICE)
    yield "embedding", {"table": table, "ids": ids}, lambda y: torch.index_select(table, 0, ids, out=y)
    heads, cos, sin = x.view(SIDE, -1, 128), normal(SIDE, 64), normal(SIDE, 64)

    def rotary(y):
        first, second, c, s = heads[..., :64], heads[..., 64:], cos[:, None], sin[:, None]
        torch.mul(first, c, out=y[..., :64]).addcmul_(second, s, value=-1)
        torch.mul(second, c, out=y[..., 64:]).addcmul_(first, s)
        return y

    yield "rotary", {"x": heads, "cos": cos, "sin": sin}, rotary
    one = normal(1, SIDE)
    yield "linear, one row", {"x": one, "weight": square}, lambda y: torch.mm(one, square.T, out=y)


def compute_bound():
    side = 4096 if DEVICE == "cuda" else 1024
    a, b = normal(side, side), normal(side, side)
    yield f"matmul, {side}", {"a": a, "b": b}, lambda y: torch.mm(a, b, out=y)
    scales = {"c": torch.empty_like(a), "alpha": 2.0, "beta": 0.0}
    yield f"gemm, {side}", {"a": a, "b": b, **scales}, lambda y: y.addmm_(a, b, beta=0, alpha=2)
    yield f"linear, {side}", {"x": a, "weight": b}, lambda y: torch.mm(a, b.T, out=y)
    images, plain = normal(side // 128, 128, 56, 56), {"stride": 1, "pad": 1, "dilation": 1}
    steps = {f"{name}_{axis}": value for name, value in plain.items() for axis in "hw"}
    for label, groups in (("3 x 3, 128 channels", 1), ("3 x 3, depthwise", 128)):
        w = normal(128, 128 // groups, 3, 3)
        peer = partial(F.conv2d, images, w, padding=1, groups=groups)
        yield f"conv2d, {label}", {"x": images, "weight": w, "groups": groups, **steps}, lambda y, peer=peer: peer()
    for label, t, s in ((f"causal, {side // 2} tokens", side // 2, side // 2), ("one query, 2048 keys", 1, 2048)):
        q, k, v = normal(t, 16, 64), normal(s, 16, 64), normal(s, 16, 64)
        peer = partial(F.scaled_dot_product_attention, *(e.transpose(0, 1)[None] for e in (q, k, v)), is_causal=t > 1)
        given = {"q": q, "k": k, "v": v, "scale": 0.125, "causal": True}
        yield f"attention, {label}", given, lambda y, peer=peer: peer()[0].transpose(0, 1)
