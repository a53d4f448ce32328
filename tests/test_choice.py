import pytest
from support import variant

from kerndex.formats.artifact import FetchedArtifact
from kerndex.formats.choice import Device, rank
from kerndex.launch.cpu import describe

PTX = ["ptx sm_80", "ptx sm_90a", "ptx sm_100f"]
V3 = "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3 avx avx2 bmi1 bmi2 f16c fma abm movbe xsave"


def artifact(**fields):
    return FetchedArtifact(variant(**fields).to_data(), None)


def gpu(arch, **more):
    return Device("GPU", arch, ("cuda_cubin", "cuda_ptx"), **more)


@pytest.mark.parametrize(
    ("offered", "device", "best"),
    [
        (["cubin sm_80"], "sm_86", "cubin sm_80"),
        (["cubin sm_86"], "sm_80", None),
        (["cubin sm_80"], "sm_75", None),
        (["cubin sm_80"], "sm_90", None),
        (["cubin sm_80", "ptx sm_80"], "sm_90", "ptx sm_80"),
        (["cubin sm_80", "ptx sm_86"], "sm_86", "cubin sm_80"),
        (["cubin sm_90", "cubin sm_90a"], "sm_90", "cubin sm_90a"),
        (PTX, "sm_90", "ptx sm_90a"),
        (PTX, "sm_103", "ptx sm_100f"),
        (PTX, "sm_120", "ptx sm_80"),
    ],
)
def test_a_gpu_gets_the_best_variant_that_fits(offered, device, best):
    artifacts = [artifact(format=f"cuda_{kind}", arch=arch) for kind, arch in map(str.split, offered)]
    fitting, rejected = rank(artifacts, gpu(device))
    assert (f"{fitting[0].format[5:]} {fitting[0].arch}" if fitting else None) == best
    assert len(fitting) + len(rejected) == len(offered)


def test_a_cpu_gets_no_instructions_that_it_lacks():
    device = describe(f"model name : Old\nflags : {V3} avx512f\n", "x86_64", 2)
    artifacts = [artifact(format="cpu_object", arch=arch) for arch in ("x86-64", "x86-64-v3", "x86-64-v4", "aarch64")]
    fitting, rejected = rank(artifacts, device)
    assert [each.arch for each in fitting] == ["x86-64-v3", "x86-64"]
    assert list(rejected.values()) == ["needs an x86-64-v4 processor", "needs an aarch64 processor"]
    assert [each.arch for each in rank(artifacts, describe("Features : fp\n", "aarch64", 2))[0]] == ["aarch64"]


def test_needs_are_held_against_the_device():
    needy = artifact(requires={"features": ["tma"], "subgroup": ["reduce"]})
    assert rank([needy], gpu("sm_80"))[1] == {needy: "needs the feature tma"}
    assert rank([needy], gpu("sm_80", features={"tma"}))[1] == {needy: "needs the subgroup operation reduce"}
    assert rank([needy], gpu("sm_80", features={"tma"}, subgroup={"reduce"}))[0] == [needy]
