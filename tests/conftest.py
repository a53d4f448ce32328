import os

import pytest
from catalogue import PROBES, examples
from hypothesis import settings
from support import needs_gpu, serving, write_manifest

import kerndex
from kerndex.registry.toolchain import find_nvcc

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    os.environ["KERNDEX_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("KERNDEX_TOKEN", None)


@pytest.fixture(scope="session")
def registry_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    manifest = write_manifest(folder / "kernels.toml", [*examples(), *PROBES])
    kerndex.build(manifest, folder / "test.kdx", formats=[] if find_nvcc() else ["cpu_object"])
    return folder / "test.kdx"


@pytest.fixture(scope="session")
def registry(registry_path):
    return kerndex.open(registry_path)


@pytest.fixture(scope="session")
def server(registry_path):
    with serving(registry_path) as running:
        yield running


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def backend(request):
    return request.param


@pytest.fixture(scope="session", params=["local", "remote"])
def session(request, backend, registry, server):
    """Each backend, in this process and on a worker."""
    with registry.on(backend) if request.param == "local" else kerndex.connect(server.url, backend=backend) as opened:
        yield opened
