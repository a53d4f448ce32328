"""Which variant runs where. The devices are described, so none of this needs a GPU."""

import json

import pytest
from support import built, cli, needs_nvcc, nvcc, ptx, refused, variant, write

import kerndex
from kerndex import Device
from kerndex.formats.artifact import FetchedArtifact
from kerndex.formats.choice import rank
from kerndex.formats.devices import describe_cpu

PTX = ["ptx sm_80", "ptx sm_90a", "ptx sm_100f"]
V3 = "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3 avx avx2 bmi1 bmi2 f16c fma abm movbe xsave"


def artifact(**fields):
    return FetchedArtifact(variant(**fields).to_data(), None)


def chosen(registry, arch, driver=None):
    found = registry.choose("k", device=Device.of(arch, driver))
    return f"{found.format.partition('_')[2]} {found.arch}"


@pytest.mark.parametrize(
    ("offered", "device", "best"),
    [
        (["cubin sm_86"], "sm_80", None),
        (["cubin sm_80", "ptx sm_86"], "sm_86", "cubin sm_80"),
        (["cubin sm_80", "cubin sm_86"], "sm_89", "cubin sm_86"),
        (["cubin sm_90", "cubin sm_90a"], "sm_90", "cubin sm_90a"),
        (["ptx sm_90a"], "sm_100", None),
        (["ptx sm_100a", "ptx sm_100f"], "sm_100", "ptx sm_100a"),
        (["ptx sm_100a", "ptx sm_100f"], "sm_103", "ptx sm_100f"),
        (["ptx sm_103f"], "sm_100", None),
        (["ptx sm_100f"], "sm_110", None),
    ],
)
def test_a_gpu_gets_the_best_variant_that_fits_in_whatever_order_they_come(offered, device, best):
    artifacts = [artifact(format=f"cuda_{kind}", arch=arch) for kind, arch in map(str.split, offered)]
    for given in (artifacts, artifacts[::-1]):
        fitting, rejected = rank(given, Device.of(device))
        assert (f"{fitting[0].format[5:]} {fitting[0].arch}" if fitting else None) == best
        assert len(fitting) + len(rejected) == len(offered)


def test_ptx_newer_than_the_driver_gives_way_or_is_named_with_both_versions(tmp_path):
    new, old = {"payload": ptx(version="9.0", arch="sm_90")}, {"payload": ptx(version="8.4", arch="sm_80")}
    both = built(tmp_path, new, old)
    assert [chosen(both, "sm_90", driver) for driver in ("12.4", "12.9", "13.0", None)] == [
        *["ptx sm_80"] * 2,
        *["ptx sm_90"] * 2,
    ]
    with refused("unavailable", "k.v1: ", "cuda_ptx sm_90 is PTX 9.0, but the driver reads up to 8.4"):
        chosen(built(tmp_path, new), "sm_90", "12.4")


def test_the_newest_ptx_of_each_driver_is_what_nvidia_lists():
    needed = pytest.importorskip("cuda.bindings.utils").get_minimal_required_cuda_ver_from_ptx_ver
    for major, minor in [(11, n) for n in range(9)] + [(12, n) for n in range(10)] + [(13, 0), (13, 1)]:
        newest = Device.of("sm_80", f"{major}.{minor}").newest_ptx
        assert needed(str(newest)) <= 1000 * major + 10 * minor
        following = f"{newest.major + 1}.0" if newest.minor == 8 else f"{newest.major}.{newest.minor + 1}"
        assert following == "9.2" or needed(following) > 1000 * major + 10 * minor
    assert Device.of("sm_80", "14.0").newest_ptx is None


@needs_nvcc
def test_a_cubin_runs_on_its_own_generation_and_ptx_on_the_later_ones(tmp_path):
    source = 'extern "C" __global__ void k(int* y) { *y = 1; }'
    cubin = {"format": "cuda_cubin", "payload": nvcc(tmp_path, source, "-cubin", "-arch=sm_80")}
    alone = built(tmp_path, cubin)
    assert chosen(alone, "sm_86") == "cubin sm_80"
    for arch in ("sm_75", "sm_90"):
        with refused("unavailable", arch, "cuda_cubin sm_80 runs only on compute capability 8.x, from 8.0"):
            chosen(alone, arch)
    toolkit = alone.find("k", 1, "cuda_cubin").variant.cuda_version
    assert chosen(alone, "sm_80", f"{toolkit.major}.0") == "cubin sm_80"
    with refused("unavailable", f"built by CUDA {toolkit}, but the driver is for {toolkit.major - 1}.8"):
        chosen(alone, "sm_80", f"{toolkit.major - 1}.8")
    assert chosen(built(tmp_path, cubin, {"payload": ptx(arch="sm_80")}), "sm_90") == "ptx sm_80"


def test_specific_and_family_targets_run_only_where_they_may(tmp_path):
    registry = built(tmp_path, *({"payload": ptx(version="8.8", arch=each.split()[1])} for each in PTX))
    assert [chosen(registry, arch) for arch in ("sm_90", "sm_103", "sm_120")] == [PTX[1], PTX[2], PTX[0]]
    assert registry.choose("k.v1", device="sm_90").arch == "sm_90a"


def test_a_cpu_gets_no_instructions_that_it_lacks():
    device = describe_cpu(f"model name : Old\nflags : {V3} avx512f\n", "x86_64", 2)
    artifacts = [artifact(format="cpu_object", arch=arch) for arch in ("x86-64", "x86-64-v4", "aarch64")]
    for same in (device, Device.of("x86-64-v3")):
        fitting, rejected = rank(artifacts, same)
        assert [each.arch for each in fitting] == ["x86-64"]
        assert list(rejected.values()) == ["needs an x86-64-v4 processor", "needs an aarch64 processor"]
    assert [each.arch for each in rank(artifacts, Device.of("x86-64-v4"))[0]] == ["x86-64-v4", "x86-64"]
    assert [each.arch for each in rank(artifacts, describe_cpu("Features : fp\n", "aarch64", 2))[0]] == ["aarch64"]


@pytest.mark.parametrize(
    ("requires", "lacking", "having", "reason"),
    [
        ({"features": ["tma"]}, "sm_89", "sm_90", "needs the feature tma"),
        ({"subgroup": ["reduce"]}, "sm_75", "sm_80", "needs the subgroup operation reduce"),
        ({"dtypes": ["bfloat16"]}, "sm_75", "sm_80", "needs the dtype bf16"),
        ({"dtypes": ["f8e4m3", "f64"]}, "sm_86", "sm_89", "needs the dtype f8e4m3"),
        ({"features": ["avx2"]}, "x86-64-v2", "x86-64-v3", "needs the feature avx2"),
    ],
)
def test_needs_are_held_against_the_device(requires, lacking, having, reason):
    kind = {"arch": "sm_75"} if "sm" in having else {"format": "cpu_object", "arch": "x86-64"}
    needy = artifact(requires=requires, **kind)
    assert rank([needy], Device.of(lacking)) == ([], {needy: reason})
    assert rank([needy], Device.of(having)) == ([needy], {})


def test_a_dtype_that_is_only_stored_needs_nothing_of_the_device():
    copy = artifact(arch="sm_75", args=["x: inout f8e4m3[n]"])
    assert rank([copy], Device.of("sm_75"))[0] == [copy]


@pytest.mark.parametrize(
    ("arch", "driver", "phrase"),
    [("8.6", None, "such as sm_86"), ("sm_86", "550.54", "such as 12.4"), ("aarch64", "12.4", "is a CPU")],
)
def test_a_device_that_cannot_be_is_refused(arch, driver, phrase):
    with refused("argument_mismatch", phrase):
        kerndex.Device.of(arch, driver)


def test_show_gives_the_reason_for_each_variant(tmp_path):
    kinds = [
        {"arch": "sm_75"},
        {"arch": "sm_80"},
        {"arch": "sm_86", "ptx_version": "9.0"},
        {"arch": "sm_90a"},
        {"format": "cpu_object", "arch": "x86-64", "requires": {"features": ["telepathy"]}},
        {"format": "metal_msl", "arch": "any"},
    ]
    write(tmp_path / "k.kdx", *((b"bytes", kind) for kind in kinds))
    words = ("show", tmp_path / "k.kdx", "k", "--device", "sm_86", "--driver", "12.4")
    verdicts = [each["verdicts"][0] for each in json.loads(cli(*words, "--json").stdout)["artifacts"]]
    assert [(each["chosen"], each["reason"]) for each in verdicts] == [
        (False, "is for another backend"),
        (False, "fits, but cuda_ptx sm_80 comes first"),
        (True, None),
        (False, "is PTX 9.0, but the driver reads up to 8.4"),
        (False, "runs only on compute capability 9.0"),
        (False, "is stored and served; launching it needs a backend from another package"),
    ]
    shown = cli(*words).stdout
    assert all((each["reason"] or "chosen") in shown for each in verdicts)
    assert "rejected" in cli(*words[:3], "--device", "sm_52").stdout
    here = cli(*words[:3]).stdout
    assert "needs the feature telepathy" in here or "needs an x86-64 processor" in here
