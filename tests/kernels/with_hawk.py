"""Kernels for hawk, which between them have every role that it writes."""

import hawk
from hawk import Grid, Index, Int32, Kernel, Matrix, Mutable, Param, Scalar, Table, Terminated, Vector, Wide, WideOut
from hawk.diff import jvp, param_planes, vjp
from hawk.ext import Kind, compensated
from hawk.math import dot, n_samples, sin


@hawk.kernel
def energy(v: Vector[3], m: Scalar, k: Param, terminated: Terminated, out: Mutable[Scalar]):
    out = 0.5 * k * sin(m) * dot(v, v)


@hawk.kernel
def scalars(x: Scalar, a: Param, c: Param[Int32], y: Mutable[Scalar], j: Mutable[Int32], seen: Mutable[Index]):
    y = a * x / n_samples()
    j = c + 1
    seen = seen + 1


@hawk.kernel
def matrices(a: Matrix[2, 3], v: Vector[3], w: Mutable[Vector[2]], b: Mutable[Matrix[2, 3]]):
    w = a @ v
    b = b + 2.0 * a


@hawk.kernel
def finishing(x: Mutable[Scalar], terminated: Terminated):
    x = x + 1.0
    terminated = x > 1.0


@hawk.kernel
def total(v: Vector[3], k: Param, terminated: Terminated, sums: Mutable[Vector[3]], mean: Mutable[Scalar]):
    sums = hawk.sum(k * v)
    mean = hawk.mean(v[0])


@hawk.kernel
def largest(x: Scalar, terminated: Terminated, top: Mutable[Scalar]):
    top = hawk.max(x)


@hawk.kernel
def centred(x: Scalar, a: Param, y: Mutable[Scalar]):
    y = a * x - hawk.mean(x * x)


@hawk.kernel
def squares(x: Scalar, k: Param, s: Mutable[Scalar]):
    s = hawk.sum(k * x * x)


@hawk.kernel
def tables(x: Scalar, i: Index, t: Table[Scalar], u: Table["row":4, "col":3], y: Mutable[Scalar]):
    y = x * t.at(i) + u.at(row=i, col=1)


@hawk.kernel
def wide(x: Scalar, i: Index, w: Wide[2], o: WideOut[Scalar]):
    o = x + w.at(edge=i, component=1)


@hawk.kernel
def boxed(lane: Grid["r", "c":64], a: Table["r", "k":32], b: Table["k":32, "c":64], y: Mutable[Scalar]):
    s = 0.0
    for k in range(32):
        s = s + a.at(r=lane.r, k=k) * b.at(k=k, c=lane.c)
    y = s


@hawk.kernel
def histogram(x: Scalar, i: Index, bins: Mutable["bin":4], spill: Mutable[Scalar]):
    hawk.scatter(bins)[i] += x
    hawk.scatter(spill)[i] += x * x


@hawk.kernel
def rows(lane: Grid["r", "c":8], x: Scalar, y: Mutable[Scalar]):
    y = x - hawk.sum(x, over="c")


@hawk.kernel
def spread(x: Scalar, mu: Mutable[Scalar], s: Mutable[Scalar]):
    a = hawk.mean(x)
    mu = a
    s = hawk.mean((x - a) * (x - a))


@hawk.kernel(kind=Kind("running", sink=compensated("y_lo")))
def running(x: Scalar, y: Mutable[Scalar]):
    y = x * x


@hawk.kernel
def scaled(x: Scalar, gain: Param, y: Mutable[Scalar]):
    y = gain * x


def derived(transform, primal, *wrt):
    return Kernel(f"{primal.name}_{transform.__name__}", transform(primal, wrt=wrt, primal_unit="elsewhere"))


# hawk puts only kernels that reach across samples in the same way, and are of one kind, into one bundle.
BUNDLES = {
    "local": [
        *(energy, scalars, matrices, finishing, total, largest, centred, squares, spread),
        param_planes(scaled),
        *(derived(vjp, total, "v", "k"), derived(jvp, total, "v", "k"), derived(jvp, spread, "x")),
        *(derived(vjp, energy, "v", "m", "k"), derived(jvp, energy, "v", "m", "k")),
        *(derived(vjp, centred, "x", "a"), derived(vjp, squares, "x")),
    ],
    "compensated": [running],
    "reading": [tables, wide, boxed, derived(jvp, tables, "x", "t")],
    "writing": [histogram, rows, derived(vjp, tables, "x", "t")],
}
