import os

import pytest
from bundles import REALS, import_all
from catalogue import PROBES, examples
from hypothesis import settings
from support import PUBLISHER, needs_gpu, serving, write_manifest

import kerndex
from kerndex.registry.toolchain import find_nvcc

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("KERNDEX_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ["KERNDEX_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty one."""
    monkeypatch.setenv("KERNDEX_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def publisher(monkeypatch):
    """For servers and clients alike."""
    monkeypatch.setenv("KERNDEX_PUBLISH_TOKEN", PUBLISHER)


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


@pytest.fixture(scope="session")
def eagle_path(tmp_path_factory):
    return import_all(tmp_path_factory.mktemp("eagle"))


@pytest.fixture(params=[*REALS])
def precision(request):
    return request.param
