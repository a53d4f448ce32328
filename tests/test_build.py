import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from support import EXAMPLES, KERNDEX, built, eventually, needs_nvcc, ptx, refused, write_manifest

import kerndex
from kerndex.registry.toolchain import HOST_FAMILY, find_nvcc


@pytest.fixture
def project(tmp_path):
    """A folder whose name would trip a careless command line, with a kernel that writes VALUE."""
    folder = tmp_path / "my $kérnels #1"
    folder.mkdir()
    (folder / "the value.h").write_text("#define VALUE 1\n")
    (folder / "k.c").write_text('#include "the value.h"\nvoid k(int* y) { *y = VALUE; }\n')
    return folder


def manifest(folder, *builds, **kernel):
    builds = [{"format": "cpu_object", "entry": "k", **build} for build in builds or [{"source": "k.c"}]]
    fields = {"target": "k", "version": 1, "args": ["y: out i32[1]"], **kernel, "build": builds}
    return write_manifest(folder / "kernels.toml", [fields])


def build(folder, *builds, **kernel):
    return kerndex.build(manifest(folder, *builds, **kernel), folder / "k.kdx")


def value(folder):
    return kerndex.open(folder / "k.kdx").kernel("k", backend="cpu")()[0]


def test_only_what_changed_is_compiled_again(project):
    (project / "other.c").write_text("void k(int* y) { *y = 9; }")
    both = ({"source": "k.c"}, {"source": "other.c", "arch": "x86-64-v4"}) if HOST_FAMILY == "x86-64" else ()
    first = build(project, *both)
    (project / "k.c").touch()
    assert build(project, *both)[1:3] == (0, first.compiled)
    header = project / "the value.h"
    before = header.stat()
    header.write_text("#define VALUE 2\n")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert build(project, *both)[1:3] == (1, first.compiled - 1)
    assert (build(project).compiled, value(project)) == (0, 2)
    assert build(project, {"source": "k.c", "flags": ["-O1"]}).compiled == 1


def test_a_changed_static_library_is_linked_again(project):
    (project / "k.c").write_text("int get(void);\nvoid k(int* y) { *y = get(); }")
    for number in (3, 4):
        (project / "get.c").write_text(f"int get(void) {{ return {number}; }}")
        subprocess.run("cc -c -fPIC get.c && ar rcs libget.a get.o", shell=True, cwd=project, check=True)
        build(project, {"source": "k.c", "flags": ["-L.", "-lget"]})
        assert value(project) == number


@pytest.mark.parametrize(("file", "option"), [("k.o", "-c"), ("k.so", "-shared")])
def test_prebuilt_objects_run_and_must_state_their_arch(project, file, option):
    subprocess.run(["cc", option, "-fPIC", "k.c", "-o", file], cwd=project, check=True)
    with refused("invalid_artifact", "needs an arch"):
        build(project, {"file": file})
    build(project, {"file": file, "arch": HOST_FAMILY})
    assert value(project) == 1


@pytest.mark.parametrize("option", [None, "-c", "-shared"], ids=["source", "object", "library"])
def test_cxx_versions_keep_their_own_statics(project, option):
    kernels = []
    for version in (1, 2):
        (project / f"{version}.cpp").write_text(
            f"#include <vector>\ninline int& n() {{ static std::vector<int> n{{{version}}}; return n[0]; }}\n"
            'extern "C" void k(int* y) { *y = n()++; }'
        )
        given = {"source": f"{version}.cpp"}
        if option:
            subprocess.run(["c++", "-fPIC", option, f"{version}.cpp", "-o", f"{version}.bin"], cwd=project, check=True)
            given = {"file": f"{version}.bin", "arch": HOST_FAMILY}
        builds = [{"format": "cpu_object", "entry": "k", **given}]
        kernels.append({"target": "k", "version": version, "args": ["y: out i32[1]"], "build": builds})
    kerndex.build(write_manifest(project / "kernels.toml", kernels), project / "k.kdx")
    first, second = (kerndex.open(project / "k.kdx").kernel("k", version, backend="cpu") for version in (1, 2))
    assert [kernel()[0] for kernel in (first, first, second)] == [1, 2, 2]


def test_fast_math_stays_within_its_kernel(project):
    build(project, {"source": "k.c", "flags": ["-ffast-math"]})
    assert value(project) == 1
    assert (sys.float_info.min / 2).hex() == "0x0.8000000000000p-1022"


def test_every_input_of_the_compiler_is_followed(project):
    for folder in ("first", "second"):
        (project / folder).mkdir()
    (project / "k.c").write_text("#include <value.h>\nint more(void);\nvoid k(int* y) { *y = VALUE + more(); }")
    files = {"second/value.h": "#define VALUE 1", "more.c": "int more(void) { return MORE; }", "options": "-DMORE=10"}
    changes = [
        (files, 11),
        ({"second/value.h": "#define VALUE 2"}, 12),
        ({"options": "-DMORE=20"}, 22),
        ({"more.c": "int more(void) { return 2 * MORE; }"}, 42),
        ({"first/value.h": "#define VALUE 3"}, 43),
    ]
    given = {"source": "k.c", "flags": ["-I", "first", "-Isecond", "more.c", "@options"]}
    for changed, expected in changes:
        for name, text in changed.items():
            (project / name).write_text(text)
        assert (build(project, given).compiled, value(project), build(project, given).compiled) == (1, expected, 0)


def test_a_failed_build_shows_the_compilers_words_and_keeps_the_old_file(project):
    build(project)
    (project / "k.c").write_text("void k(int* y) {\n  *y = oops;\n}")
    with refused("invalid_artifact", "kernels.toml: k.v1, build 1", "k.c:2:", "oops"):
        build(project)
    (project / "k.c").write_text("void gone(void);\nvoid k(int* y) { gone(); }")
    with refused("invalid_artifact", "undefined reference", "gone"):
        build(project)
    assert value(project) == 1


def test_a_killed_build_leaves_the_old_file_and_nothing_else(project):
    build(project)
    with (project / "huge.bin").open("wb") as file:
        file.write(b"\0asm")
        file.truncate(8 << 30)
    path = manifest(project, {"format": "webassembly_module", "file": "huge.bin"})
    before = sorted(project.iterdir())
    with subprocess.Popen([*KERNDEX, "build", path, "-o", project / "k.kdx"]) as process:
        eventually(lambda: int(open(f"/proc/{process.pid}/io").read().split()[3]) > 20 << 20)  # noqa: SIM115
        process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    assert sorted(project.iterdir()) == before
    assert value(project) == 1


def test_a_payload_is_never_whole_in_memory(project):
    with (project / "large.bin").open("wb") as file:
        file.write(b"\0asm")
        file.truncate(400 << 20)
    path = manifest(project, {"format": "webassembly_module", "file": "large.bin"})
    script = "import kerndex, sys; kerndex.build(*sys.argv[1:]); print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", script, path, project / "k.kdx"], text=True)
    assert int(status.partition("VmHWM:")[2].split()[0]) < 150 << 10
    assert kerndex.open(project / "k.kdx").find("k", 1, "wasm").size == 400 << 20
    (project / "k.kdx").unlink()


def test_compilers_run_side_by_side(project, monkeypatch):
    # Each of these compilers waits until the other has started.
    meeting = project / "meeting"
    meeting.mkdir()
    (project / "cc").write_text(
        '#!/bin/sh\ntouch meeting/$$\nuntil [ $(ls meeting | wc -l) -ge 2 ]; do sleep 0.05; done\nexec cc "$@"'
    )
    (project / "cc").chmod(0o755)
    monkeypatch.setenv("CC", f"timeout 20 '{project / 'cc'}'")
    builds = [[{"format": "cpu_object", "entry": "k", "source": "k.c", "flags": [f"-O{n}"]}] for n in (1, 2)]
    kernels = [
        {"target": f"k{n}", "version": 1, "args": ["y: out i32[1]"], "build": each} for n, each in enumerate(builds)
    ]
    assert kerndex.build(write_manifest(project / "kernels.toml", kernels), project / "k.kdx", jobs=2).compiled == 2


def test_the_same_sources_build_the_same_bytes_anywhere(tmp_path):
    for name in ("here", "far/away"):
        folder = shutil.copytree(EXAMPLES, tmp_path / name)
        kerndex.build(folder / "kernels.toml", folder / "k.kdx", formats=[] if find_nvcc() else ["cpu_object"])
        time.sleep(1)
    assert (tmp_path / "here/k.kdx").read_bytes() == (tmp_path / "far/away/k.kdx").read_bytes()


def test_a_manifest_saved_on_windows_builds_the_same(project):
    (project / "k.c").rename(project / "mön noyau.c")
    build(project, {"source": "mön noyau.c"}, doc="two\nlines", block=[8])
    path = project / "kernels.toml"
    typed = path.read_text().replace("y: out i32[1]", " y :\\tout  int32 [ 1 ] ").replace("[8]", "8")
    path.write_text(typed.replace('"two\\nlines"', '"""two\nlines"""'))
    for each in (path, project / "mön noyau.c"):
        each.write_bytes(b"\xef\xbb\xbf" + each.read_bytes().replace(b"\n", b"\r\n"))
    kerndex.build(path, project / "again.kdx")
    assert (project / "again.kdx").read_bytes() == (project / "k.kdx").read_bytes()


@needs_nvcc
def test_a_name_that_nvcc_would_give_to_a_shell_is_refused(project):
    (project / "$(true).cu").touch()
    with refused("invalid_artifact", "through a shell"):
        build(project, {"format": "cuda_ptx", "source": "$(true).cu"})


@needs_nvcc
def test_cuda_headers_are_followed(project):
    (project / "k.cu").write_text('#include "the value.h"\nextern "C" __global__ void k(int* y) { *y = VALUE; }')
    cuda = {"format": "cuda_ptx", "source": "k.cu"}
    assert [build(project, cuda).compiled for _ in range(2)] == [1, 0]
    (project / "the value.h").write_text("#define VALUE 12345\n")
    build(project, cuda)
    assert b"12345" in bytes(kerndex.open(project / "k.kdx").find("k", 1, "cuda_ptx").payload)


@pytest.mark.parametrize(
    ("given", "kernel", "code", "phrases"),
    [
        ({"source": "k.c"}, {"gird": [1]}, "invalid_artifact", ["k: unknown key 'gird'", "'grid'"]),
        ({"source": "k.c", "flag": []}, {}, "invalid_artifact", ["k, build 1: unknown key 'flag'", "'flags'"]),
        ({"source": "k.c", "bounds": {}}, {}, "invalid_artifact", ["bounds belongs to the kernel"]),
        ({"source": "k.c"}, {"bounds": {"n": {"maxi": 1}}}, "invalid_artifact", ["bounds.n.maxi", "'max'"]),
        ({"source": "k.c"}, {"version": "1"}, "invalid_artifact", ["version", "integer"]),
        ({"source": "k.c"}, {"block": [0]}, "invalid_artifact", ["k.v1, build 1", "block x is 0"]),
        (
            {"source": "k.c", "entry": "sqrt"},
            {},
            "invalid_artifact",
            ["k.c: entry sqrt: there is no such entry", ": k"],
        ),
        ({"source": "k.c", "flags": ["-march=native"]}, {}, "invalid_artifact", ["set arch instead"]),
        ({"source": "k.c", "flags": ["-mavx2"]}, {}, "invalid_artifact", ['set arch = "x86-64-v3"']),
        ({"source": "the value.h"}, {}, "invalid_artifact", ["is not C or C++"]),
        ({"source": "k.c"}, {"args": ["y: f32[1]"]}, "invalid_artifact", ["k.v1: args: "]),
        ({"source": "k.c"}, {"requires": ["avx2"]}, "invalid_artifact", ["{ features = [...] }"]),
        (
            {"format": "cuda_ptx", "source": "k.c"},
            {"requires": {"subgroup": ["shufle"]}},
            "invalid_artifact",
            ["'shuffle'"],
        ),
        ({"source": "k.c", "file": "k.c"}, {}, "invalid_artifact", ["either source"]),
        ({"source": "k.c", "arch": [HOST_FAMILY] * 2}, {}, "duplicate_artifact", ["given twice"]),
        ({"source": "gone.c"}, {}, "not_found", ["gone.c", "No such file"]),
        ({"file": "k.c", "arch": HOST_FAMILY}, {}, "invalid_artifact", ["k.c", "name it as source"]),
        ({"format": "cuda_ptx", "file": "the value.h"}, {}, "invalid_artifact", ["not PTX"]),
        ({"format": "cuda_cubin", "source": "k.c"}, {}, "invalid_artifact", ["needs an arch"]),
        (
            {"source": "k.c"},
            {"args": ["y: out f32[1]"]},
            "invalid_artifact",
            ["k.v1, build 1", "k.c: entry k: parameter 1"],
        ),
        ({"source": "k\0.c"}, {}, "invalid_artifact", ["NUL"]),
        ({"format": "metal_msl", "source": "k.c"}, {}, "invalid_artifact", ["does not compile metal_msl"]),
    ],
)
def test_a_mistake_names_the_file_the_kernel_and_the_field(project, given, kernel, code, phrases):
    with refused(code, "kernels.toml", *phrases):
        build(project, given, **kernel)


def test_a_build_never_overwrites_its_inputs(project):
    for output in ("kernels.toml", "k.c"):
        with refused("argument_mismatch", "own inputs"):
            kerndex.build(manifest(project), project / output)


def test_python_builds_from_bytes_what_a_manifest_builds_from_files(project, monkeypatch):
    subprocess.run(["cc", "-shared", "-fPIC", "k.c", "-o", "k.so"], cwd=project, check=True)
    (project / "k.ptx").write_bytes(ptx())
    cpu = {"format": "cpu_object", "arch": HOST_FAMILY}
    build(project, {**cpu, "file": "k.so"}, {"format": "cuda_ptx", "file": "k.ptx"}, block=[2, 2])
    expected = (project / "k.kdx").read_bytes()
    library = memoryview((project / "k.so").read_bytes())
    monkeypatch.chdir(project)
    for builds in (
        [{**cpu, "payload": library}, {"payload": ptx()}],
        [{**cpu, "file": project / "k.so"}, {"file": "k.ptx"}],
    ):
        built(project, *builds, block=(2, 2), doc=None)
        assert (project / "k.kdx").read_bytes() == expected


def test_an_object_given_as_bytes_is_linked(project):
    subprocess.run(["cc", "-c", "-fPIC", "k.c"], cwd=project, check=True)
    built(project, {"format": "cpu_object", "arch": HOST_FAMILY, "payload": (project / "k.o").read_bytes()})
    assert value(project) == 1


def test_manifests_and_python_kernels_go_into_one_registry(project, tmp_path):
    extra = {
        "target": "k",
        "version": 1,
        "args": ["y: out i32[1]"],
        "build": [{"format": "cuda_ptx", "entry": "k", "payload": ptx()}],
    }
    assert kerndex.build(iter([manifest(project), extra]), project / "k.kdx").variants == 2
    assert value(project) == 1
    for kernels, code, phrase in [
        ([extra, extra], "duplicate_artifact", "given twice"),
        ([manifest(project), {**extra, "args": ["y: inout i32[1]"]}], "invalid_artifact", "share a version"),
        ([extra, {}], "invalid_artifact", "kernel 2: target is missing"),
        ([7], "invalid_artifact", "must be a dict"),
        (None, "invalid_artifact", "must be a dict"),
        ([], "invalid_artifact", "there is no build"),
        ({**extra, "build": [{"format": "cuda_ptx", "entry": "k"}]}, "invalid_artifact", "or payload"),
    ]:
        with refused(code, phrase):
            kerndex.build(kernels, project / "k.kdx")
