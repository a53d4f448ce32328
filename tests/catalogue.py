"""The kernels that the launch tests use, beside those of the examples."""

import tomllib

from support import EXAMPLES, KERNELS

from kerndex.formats.dtypes import DTYPES

CPU = {"format": "cpu_object", "source": str(KERNELS / "probes.c")}
CUDA = {"format": "cuda_ptx", "source": str(KERNELS / "probes.cu")}
CPU_ONLY = {"format": "cpu_object", "source": str(KERNELS / "cpu_only.c")}
TROUBLE = {"format": "cpu_object", "source": str(KERNELS / "trouble.c"), "flags": ["-fopenmp"]}
TROUBLES = ["fail", "divide", "recurse", "hoard", "scribble", "say", "babble", "pause_self", "in_parallel"]
SECOND = str(KERNELS / "second.c")
SCALARS = ["bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f32", "f64"]
SCALE = ["x: in f32[n]", "y: out f32[n]", "n: u32", "a: f32"]


def probe(name, args, entry=None, builds=(CPU, CUDA), version=1, **fields):
    builds = [{**build, "entry": entry or name} for build in builds]
    return {"target": f"test.{name}", "version": version, "args": args, **fields, "build": builds}


def examples():
    kernels = tomllib.loads((EXAMPLES / "kernels.toml").read_text())["kernel"]
    for kernel in kernels:
        for build in kernel["build"]:
            build["source"] = str(EXAMPLES / build["source"])
    return kernels


PROBES = [
    probe("scale", SCALE),
    probe("scale_in_place", SCALE, "scale", in_place=[["x", "y"]]),
    probe("scale_bounded", SCALE, "scale", bounds={"n": {"min": 4, "max": 16, "multiple_of": 2}}, where=["n != 10"]),
    probe("scale_static", SCALE[:3], "scale", static=["a: f32 = 0.5"]),
    probe("keywords", ["self: in f32[n]", "lambda: out f32[n]", "n: u32", "plan: f32"], "scale"),
    probe("pairs", ["x: in f32[2 * n]", "y: out f32[n]", "n: u32", "a: f32"], "scale"),
    probe("add_bias", ["x: in f32[n]", "bias: in f32[n]?", "y: out f32[n]", "n: u32"]),
    probe("min_max", ["x: in i32[n]", "low: out i32[]", "high: out i32[]?", "n: u32"]),
    probe("count_up", ["total: zeroed u32[1]", "by: u32"]),
    probe("echo", ["s: out i64[4]", "u: out u64[5]", "f: out f64[2]", *(f"a_{name}: {name}" for name in SCALARS)]),
    *(
        probe(
            f"copy_{name}",
            [f"x: in {name}[m, n]", f"y: out {name}[m, n]"],
            "copy_bytes",
            params=["ptr: x", "ptr: y", f"u64: m * n * {dtype.size}"],
        )
        for name, dtype in DTYPES.items()
    ),
    probe(
        "structs",
        ["x: in f32[n + 1]", "y: out f32[n]", "n: u32", "by: f32", "shift: f32"],
        params=["y", ["x", "u8: 1", ["i8: -1", "f64: by"], "u16: n"], ["shift", "i32: 2 * n"]],
    ),
    probe("by_reference", ["y: out f32[n]", "n: u32", "a: f32"], params=["&n", "y", "&a"]),
    probe(
        "row_sums",
        ["x: in f32[m, n]", "y: out f32[m]", "seen: out i64[1]"],
        params=["x", "y", "seen", "i32: m", "i32: n", "i64: stride(x, 0)"],
    ),
    probe("address", ["x: in u8[*]", "y: out u64[2]"], align={"x": 64}),
    probe("write", ["y: out i32[1]"], "write_one"),
    probe(
        "write",
        ["y: out i32[1]"],
        "write_one",
        [{**CPU, "source": SECOND}, {**CUDA, "source": SECOND, "flags": ["-x", "cu"]}],
        2,
    ),
    probe("forgetful", ["y: out i32[n]", "n: u32"], params=["y"]),
    probe("flat", ["y: out i32[m * n]", "m: u32", "n: u32"], "forgetful", params=["y"]),
    probe("area", ["x: in u8[m, n, 0]", "y: zeroed u32[1]"], "count_up", params=["y", "u32: m * n"]),
    probe("area_exact", ["x: in u8[m, n, 0]", "y: out u64[1]"], "store", params=["y", "u64: m * n"]),
    probe("where", ["x: in u8[*]", "y: out u64[1]"], "store", params=["y", "ptr: x"]),
    probe("is_given", ["x: in f32[n]?", "y: out u64[1]"], "store", params=["y", "ptr: x"]),
    probe("crash", ["y: inout i32[1]", "where: u64"]),
    probe("spin", ["y: inout i32[1]", "turns: u64"]),
    probe(
        "blocks",
        ["hits: zeroed u32[z, y, x]", "x: u32", "y: u32", "z: u32", "threads: u32"],
        builds=[{**CPU_ONLY, "abi": "grid"}, CUDA],
        params=["hits"],
        grid=["x", "y", "z"],
        block=["threads"],
    ),
    probe(
        "threads", ["ids: out i64[n]", "n: u32", "microseconds: u32"], builds=[{**CPU_ONLY, "abi": "grid"}], grid=["n"]
    ),
    probe("packed", SCALE, builds=[{**CPU_ONLY, "abi": "params", "count": "n"}], params=["x", "y", "a"]),
    probe(
        "ranged",
        ["hits: zeroed u32[n]", "n: u32"],
        builds=[{**CPU_ONLY, "abi": "range", "count": "n"}],
        params=["hits"],
        grid=["ceil_div(n, 7)"],
        block=[7],
    ),
    probe("defaults", ["x: in f32[n] = 2.5", "bias: in f32[n] = 0", "y: inout f32[n] = -1", "n: u32"], "add_bias"),
    probe("alike", ["x: in u8[*]", "y: out u8[*x]"], "copy_bytes", params=["ptr: x", "ptr: y", "u64: 1"]),
    probe("leave", ["status: i32"], builds=[CPU_ONLY]),
    *(probe(name, ["y: inout i32[1]"], builds=[TROUBLE]) for name in TROUBLES),
    probe("attempt", ["result: out i32[1]", "text: in u8[*]", "what: i32", "number: i32"], builds=[TROUBLE]),
    probe("trap", ["y: inout i32[1]"], builds=[CUDA]),
    probe("nap", ["y: inout i32[1]", "microseconds: u32"], builds=[CPU_ONLY]),
    probe("shared_bytes", ["y: zeroed u32[1]", "size: u32"], builds=[CUDA], shared="size"),
    probe(
        "cluster_size",
        ["y: out u32[1]", "n: u32"],
        builds=[{**CUDA, "arch": "sm_90"}],
        params=["y"],
        grid=["n"],
        cluster=[2],
    ),
    probe("needs_more", ["y: out i32[1]"], "write_one", [CPU], requires={"features": ["telepathy"]}),
]


WAVE_BUGS = ["right", "scaled", "one_element", "scalar", "forgets_an_output", "kink", "not_a_number"]


def waves(precision, bugs=WAVE_BUGS[:1], formats=("cpu_object", "cuda_ptx")):
    """PRECISION.wave, and for each bug a VJP and a JVP of it."""
    real, primal = "double" if precision == "f64" else "float", f"{precision}.wave"

    def kernel(target, entry, buffers, scalars="", **fields):
        args = [f"{name}: {access} {precision}[n]" for name, access in map(str.split, buffers.split(","))]
        common = {"source": str(KERNELS / "waves.c"), "entry": entry}
        flags = {"cpu_object": [f"-DREAL={real}"], "cuda_ptx": [f"-DREAL={real}", "-x", "cu"]}
        return {
            "target": target,
            "version": 1,
            "args": [*args, "n: u32", *(f"{name}: {precision}" for name in ["a", *scalars.split()])],
            "block": [64],
            "reference": {"atol": 1e-5},
            **fields,
            "build": [{"format": format, "flags": flags[format], **common} for format in formats],
        }

    def derivative(kind, bug, buffers, scalars=""):
        seeds = {f"{'bar' if kind == 'vjp' else 'dot'}_{name}": {"min": -1, "max": 1} for name in "xyza"}
        fields = {"derivative": {"kind": kind, "primal": f"{primal}.v1", "wrt": ["x", "z", "a"]}, "inputs": seeds}
        return kernel(
            f"{primal}_{kind}_{bug}",
            f"wave_{kind}",
            buffers,
            scalars,
            static=[f"bug: i32 = {WAVE_BUGS.index(bug)}"],
            **fields,
        )

    ranges = {name: {"min": -3, "max": 3} for name in "xza"} | {"n": {"max": 5000}}
    return [
        kernel(primal, "wave", "x in, y out, z inout", inputs=ranges),
        *(derivative("vjp", bug, "x in, bar_y in, bar_z inout, bar_x out, bar_a out") for bug in bugs),
        *(derivative("jvp", bug, "x in, dot_x in, dot_y out, dot_z inout", "dot_a") for bug in bugs),
    ]
