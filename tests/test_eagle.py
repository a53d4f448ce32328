"""Imported plugins give what hawk's own runtime does, on each backend, here and on a worker."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bundles import FIRST_ABI, REALS, first_abi, hawk_build, hawks_kernels
from support import cli, needs_nvcc, refused, serving

import kerndex
from kerndex.launch import machine
from kerndex.registry.toolchain import HOST_FAMILY

SIZES = (1, 33, 1000, 200_003)


@pytest.fixture(scope="module")
def eagle_server(eagle_path):
    with serving(eagle_path) as running:
        yield running


@pytest.fixture(scope="module", params=["local", "remote"])
def plugins(request, backend, eagle_path, eagle_server):
    is_local = request.param == "local"
    with kerndex.open(eagle_path).on(backend) if is_local else kerndex.connect(eagle_server.url, backend) as opened:
        yield opened


def arguments(name, n, real):
    generator = np.random.default_rng(n)

    def reals(*shape):
        return generator.uniform(-2, 2, shape).astype(real)

    x, i, mask, r = reals(n), generator.integers(0, 4, n), generator.random(n) < 0.3, n // 64 + 2
    mask[0] = False
    return {
        "energy": lambda: {"v": reals(3, n), "m": x, "k": 1.5, "terminated": mask, "out": reals(n)},
        "scalars": lambda: {"x": x, "a": 0.25, "c": -7, "y": reals(n), "j": np.zeros(n, np.int32), "seen": i + 2**40},
        "matrices": lambda: {"a": reals(6, n), "v": reals(3, n), "w": reals(2, n), "b": reals(6, n)},
        "finishing": lambda: {"x": x, "terminated": mask, "finished_count": np.zeros(1, np.uint32)},
        "total": lambda: {"v": reals(3, n), "k": 2.0, "terminated": mask, "sums": reals(3), "mean": reals(1)},
        "largest": lambda: {"x": x - 5, "terminated": mask, "top": reals(1)},
        "centred": lambda: {"x": x, "a": 3.0, "y": reals(n)},
        "running": lambda: {"x": x, "y": reals(n), "y_lo": 0 * x},
        "scaled_params": lambda: {"x": x, "gain": reals(1), "y": reals(n)},
        "tables": lambda: {"x": x, "i": i, "t": reals(4), "u": reals(4, 3), "y": reals(n)},
        "wide": lambda: {"x": x, "i": i, "w": reals(4, 2), "o": reals(n)},
        "boxed": lambda: {"a": reals(r, 32), "b": reals(32, 64), "y": reals(r, 64)},
        "histogram": lambda: {"x": x, "i": i, "bins": reals(4), "spill": reals(5)},
        "rows": lambda: {"x": reals(r, 8), "y": reals(r, 8)},
    }[name]()


def by_hawk(eagle_path, precision, name, given):
    import hawk

    folder = next(eagle_path.parent.glob(f"{precision}-*/{name}.so")).parent
    arrays = copied(given)
    # hawk takes the lanes of a kernel that it has split only as one axis.
    hawk.run(hawk.load(folder, name), **{key: each.ravel() if name == "rows" else each for key, each in arrays.items()})
    return arrays


def copied(given):
    return {name: each.copy() if isinstance(each, np.ndarray) else each for name, each in given.items()}


@pytest.mark.parametrize(
    "name",
    [
        *("energy", "scalars", "matrices", "finishing", "total", "largest", "centred", "running", "scaled_params"),
        *("tables", "wide", "boxed", "histogram", "rows"),
    ],
)
def test_a_plugin_gives_what_hawk_does(plugins, backend, eagle_path, precision, name):
    kernel = plugins.kernel(f"{precision}.{name}", 1)
    for n in SIZES:
        given = arguments(name, n, REALS[precision])
        expected, ours = by_hawk(eagle_path, precision, name, given), copied(given)
        kernel(**ours)
        assert any(not np.array_equal(expected[each], given[each]) for each in given)
        # The same code on the same machine gives the same bits, unless kerndex has ended a sum itself.
        is_same = backend == "cpu" and name not in ("total", "centred")
        slack = 0 if is_same else 64 * np.finfo(REALS[precision]).eps
        for each in given:
            np.testing.assert_allclose(ours[each], expected[each], slack, slack, err_msg=f"{each}, with {n} samples")


def test_a_terminated_sample_is_skipped(plugins, precision):
    energy, real = plugins.kernel(f"{precision}.energy"), REALS[precision]
    v, m, mask = np.ones((3, 3), real), np.full(3, np.pi / 2, real), np.array([False, True, False])
    assert energy(v=v, m=m, k=2, terminated=mask, out=np.full(3, -1, real)).tolist() == [3, -1, 3]
    assert energy(v=v, m=m, k=2, terminated=mask).tolist() == [3, 0, 3]
    assert energy(v=v, m=m, k=2).tolist() == [3, 3, 3]
    assert energy(v=plugins.put(v), m=plugins.put(m), k=2).numpy().tolist() == [3, 3, 3]


def test_sums_go_on_from_what_they_are_given_and_may_have_no_terms(plugins):
    histogram, x, i = plugins.kernel("f64.histogram"), np.array([1.0, 2, 4]), np.array([3, 0, 3])
    bins, spill = histogram(x=x, i=i, spill_size=4)
    assert (bins.tolist(), spill.tolist()) == ([2, 0, 0, 5], [4, 0, 0, 17])
    histogram(x=x, i=i, bins=bins, spill=spill)
    histogram(x=x[:0], i=i[:0], bins=bins, spill=spill)
    assert bins.tolist() == [4, 0, 0, 10]
    assert plugins.kernel("f64.squares")(x=x[:0], k=1).tolist() == [0]
    assert plugins.kernel("f64.squares")(x=np.array([1e8, *[0.5] * 4000]), k=1).tolist() == [1e16 + 1000]
    assert plugins.kernel("f64.squares")(x=np.array([np.inf, *[1] * 99]), k=1).tolist() == [np.inf]


def test_a_stepping_kernel_takes_one_step_unless_it_is_told_more(plugins):
    finishing = plugins.kernel("f64.finishing")
    for more, x, done in [({}, -1.5, 0), ({"fused_steps": np.array([9])}, 1.5, 1)]:
        for put in (np.array, plugins.put):
            results = finishing(x=put(np.array([-2.5])), **{name: put(each) for name, each in more.items()})
            assert [np.asarray(each).tolist() for each in results] == [[x], [done], [bool(done)]]


def test_the_first_abi(plugins, precision):
    real, n = REALS[precision], 1000
    generator = np.random.default_rng(0)
    v, a, mass, table = (generator.integers(-9, 9, shape).astype(real) for shape in [(3, n), (6, n), n, (2, 3)])
    mask, steps = generator.random(n) < 0.3, np.full(n, 2**60)
    given = {
        "v": v,
        "a": a,
        "mass": mass,
        "table": table,
        "terminated": mask,
        "steps": steps,
        "k": 0.5,
        "by": 2**53 + 1,
    }
    out, age, _ = plugins.kernel(f"{precision}.old")(out=np.ones((3, n), real), **given)
    np.testing.assert_array_equal(out, 1 + ~mask * (0.5 * mass * v + a[3:]))
    np.testing.assert_array_equal(age, 1.5 + ~mask * table[np.arange(n) % 2, 2])
    np.testing.assert_array_equal(steps, 2**60 + ~mask * (2**53 + 1 + n))


def test_every_call_is_held_against_a_full_contract(plugins):
    for name, changes, phrase in [
        ("energy", {"v": np.ones((5, 3))}, "v has shape (5, 3)"),
        ("energy", {"m": np.ones(4)}, "m has shape (4,)"),
        ("energy", {"m": np.ones(5, np.float32)}, "m holds float32"),
        ("energy", {"terminated": np.zeros(5)}, "terminated holds float64"),
        ("energy", {"k": None}, "k is missing"),
        ("scalars", {"c": 1.5}, "c is 1.5"),
        ("scalars", {"seen": None}, "seen is missing"),
        ("matrices", {"a": np.ones((4, 5))}, "a has shape (4, 5)"),
        ("tables", {"t": np.ones(3)}, "t has shape (3,)"),
        ("scaled_params", {"gain": np.ones(0)}, "gain has shape (0,)"),
        ("wide", {"o": np.ones(4)}, "n_samples = 4 (from o)"),
        ("histogram", {"bins": np.ones(3)}, "bins has shape (3,)"),
    ]:
        with refused("argument_mismatch", phrase):
            plugins.kernel(f"f64.{name}")(**arguments(name, 5, np.float64) | changes)


def test_one_kernel_serves_many_threads_and_a_bound_call(eagle_path):
    energy = kerndex.open(eagle_path).kernel("f64.energy", backend="cpu")
    v, m = np.ones((3, 50_000)), np.full(50_000, np.pi / 2)
    with ThreadPoolExecutor(8) as threads:
        assert [*threads.map(lambda k: {*energy(v=v, m=m, k=k)}, range(64))] == [{1.5 * k} for k in range(64)]
    again = energy.bind(v=v, m=m, k=2)
    v *= 2
    assert {*again()} == {12}


def test_the_command_and_http(eagle_path, eagle_server, tmp_path):
    bundles = [eagle_path.parent / f"f64-{name}" for name in ("reading", "writing")]
    told = cli("import", *bundles, "--shape", "u=4,3", "--format", "cpu", cwd=tmp_path)
    assert (told.stderr, told.stdout.partition(",")[0]) == ("", "f64-reading.kdx: 12 kernels")
    registry = kerndex.open(tmp_path / "f64-reading.kdx")
    tables, derivative = (registry.get(f"eagle.{name}", 1) for name in ("tables", "tables_vjp"))
    assert tables.arch == machine.cpu().arch
    assert {"t: in f64[*]", "u: in f64[4, 3]"} <= {*tables.record["args"]}
    assert "bar_t: inout f64[*t] = 0" in derivative.record["args"]
    words = ["eagle.tables_vjp", "--backend", "cpu", "x=[2]", "i=[1]", "t=[[5,7]]", "bar_y=[3]"]
    assert "bar_t = [[0. 6.]]" in cli("run", "f64-reading.kdx", *words, cwd=tmp_path).stdout
    assert "needs that of t, (1, 2)" in cli("run", "f64-reading.kdx", *words, "bar_t=[0]", cwd=tmp_path).stderr
    assert eagle_server.launch("f64.squares", x=[1, 2], k=2).json()["outputs"] == {"s": [10]}

    alone = cli(
        "import", bundles[1] / "manifest.json", "-o", "w.kdx", "--arch", HOST_FAMILY, "--version", 3, cwd=tmp_path
    )
    assert "its primal, tables, is not among the plugins" in alone.stderr
    assert kerndex.open(tmp_path / "w.kdx").get("eagle.tables_vjp.v3").arch == HOST_FAMILY
    assert "no plugin has such a plane" in cli("import", bundles[0], "--shape", "x=3", cwd=tmp_path).stderr
    assert "not an eagle bundle" in cli("import", tmp_path, cwd=tmp_path).stderr
    assert (
        "other arguments or types" in cli("import", bundles[0], eagle_path.parent / "f32-reading", cwd=tmp_path).stderr
    )


def test_importing_runs_none_of_the_plugins_code(tmp_path):
    witness, bundle = tmp_path / "loaded", first_abi(tmp_path / "old")
    assert cli("import", bundle, cwd=tmp_path, PLUGIN_LOADED=witness).returncode == 0
    assert not witness.exists()
    cli("run", "old.kdx", "eagle.old", "--backend", "cpu", cwd=tmp_path, PLUGIN_LOADED=witness)
    assert witness.exists()


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return first_abi(tmp_path_factory.mktemp("old"))


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"arg_spec": [["ghost", "g"]]}, "g has the unknown role 'ghost'"),
        ({"schema_version": 4, "arg_spec": 1}, "schema_version is 4"),
        ({"params_schema": 3}, "params_schema is 3"),
        ({"scalar_type": "softdouble"}, "softdouble, which does not run on the host"),
        ({"scalar_type": "float16"}, "scalar_type is 'float16'"),
        ({"derivative": {"kind": "vjp", "wrt": ["v"], "residuals": ["r0"]}}, "a derivative with residuals (r0)"),
        ({"aether_abi": "aether-abi/3"}, "aether-abi/3"),
        ({"aether_abi": "aether-abi/2"}, "does not go with schema_version 1"),
        ({"aether_abi": "aether-abi/2", "schema_version": 2}, "no eagle_layout_sizes"),
        ({"pattern": "neural_block"}, "neural_block"),
        ({"exec_access": "mapreduce"}, "mapreduce"),
        ({"dispatch": [{"K": 2, "policy": "segmented"}]}, "segmented"),
        ({"arg_spec": [*FIRST_ABI["arg_spec"], ["lookup", "active_map"]]}, "active set"),
        ({"arg_spec": [["per_sample", "x: in f32[1]"]]}, "arg_spec.0.1"),
        ({"arg_spec": [*FIRST_ABI["arg_spec"], ["uniform", "v"]]}, "one name"),
        ({"arg_spec": FIRST_ABI["arg_spec"][:-2]}, "it describes 'by', which is not in its arg_spec"),
        ({"arg_dtypes": {"mass": "float32"}}, "mass is float32, but its scalar_type is float64"),
        ({"mat_shapes": {}}, "how many components a has"),
        ({"stages": [{"kernel": "old"}, {"kernel": "old_2"}]}, "'old_2' is not in the bundle"),
        ({"host_entry": "absent"}, "absent"),
    ],
)
def test_what_could_not_run_right_is_refused_by_name(old, tmp_path, changes, phrase):
    bundle = shutil.copytree(old, tmp_path / "old")
    (bundle / "old.json").write_text(json.dumps(FIRST_ABI | changes))
    with refused("invalid_artifact", "old", phrase):
        kerndex.build(kerndex.from_eagle(bundle), tmp_path / "out.kdx")
    assert not (tmp_path / "out.kdx").exists()


def test_a_manifest_is_distrusted_too(old, tmp_path):
    bundle = shutil.copytree(old, tmp_path / "old")
    plugin = json.loads((bundle / "manifest.json").read_text())["plugins"][0]
    for manifest, code, phrase in [
        ({"schema_version": 4, "plugins": []}, "invalid_artifact", "schema_version is 4"),
        ({"plugins": [plugin | {"enabled": False}]}, "invalid_artifact", "no enabled plugin"),
        ({"plugins": [plugin, plugin]}, "invalid_artifact", "one id"),
        ({"plugins": [plugin | {"artifact": "../old/old.so"}]}, "invalid_artifact", "not a file inside the bundle"),
        ({"plugins": [plugin | {"artifact": "gone.so"}]}, "not_found", "gone.so"),
        ({"plugins": [plugin | {"artifact": "old.json"}]}, "invalid_artifact", "ELF"),
        ({"plugins": [plugin | {"format": "fatbin"}]}, "invalid_artifact", "fatbin"),
        ([], "invalid_artifact", "not a JSON object"),
    ]:
        (bundle / "manifest.json").write_text(json.dumps(manifest))
        with refused(code, phrase):
            kerndex.from_eagle(bundle)


@pytest.mark.parametrize(
    "format", ["cpu_object", *(pytest.param(f"cuda_{kind}", marks=needs_nvcc) for kind in ("ptx", "cubin"))]
)
def test_other_struct_sizes_are_refused_in_each_format(tmp_path, format):
    options = {} if format == "cpu_object" else {"arch": "sm_80", "as_ptx": format == "cuda_ptx"}
    kernels = [hawks_kernels().energy]
    right = kerndex.from_eagle(hawk_build(kernels, tmp_path / "right", **options), formats=format)
    kerndex.build(right, tmp_path / "right.kdx")
    assert kerndex.open(tmp_path / "right.kdx").find("eagle.energy", 1, format)
    wrong = hawk_build(kernels, tmp_path / "wrong", layout_sizes_override=(40, 32, 32, 8, 24), **options)
    with refused("invalid_artifact", "other struct sizes", "index 8 bytes, not 4"):
        kerndex.from_eagle(wrong, formats=format)


@needs_nvcc
def test_bundles_for_several_gpus_make_one_kernel_and_softdouble_may_run_there(tmp_path):
    bundles = [hawk_build([hawks_kernels().energy], tmp_path / arch, arch=arch) for arch in ("sm_80", "sm_90")]
    kerndex.build(kerndex.from_eagle(bundles), tmp_path / "both.kdx")
    assert [each.arch for each in kerndex.open(tmp_path / "both.kdx").artifacts("eagle.energy")][1:] == [
        "sm_80",
        "sm_90",
    ]
    soft = first_abi(tmp_path / "soft", with_cuda=True, scalar_type="softdouble")
    with refused("invalid_artifact", "softdouble", "--format cuda_ptx"):
        kerndex.from_eagle(soft)
    assert "v: in f64[3, nsamples]" in kerndex.from_eagle(soft, formats="cuda_ptx")[0]["args"]
