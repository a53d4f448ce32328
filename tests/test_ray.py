"""Workers on Ray. The cases are in on_ray.py, which runs where nothing but loopback can be reached."""

import importlib.util
import sys

import pytest
from clusters import can_seal, run_sealed
from support import ROOT, cli


@pytest.mark.timeout(900)
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="ray is not installed")
@pytest.mark.skipif(not can_seal(), reason="this machine makes no network namespace, outside which Ray must not run")
def test_on_a_cluster():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/on_ray.py"]
    run = run_sealed(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_what_would_not_join_a_cluster_is_refused_before_ray_is_touched(registry_path, tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError('not here')")
    path = ":".join([str(tmp_path), *sys.path])
    for options, phrase in [
        (["--ray", "local"], "the address of a running cluster"),
        (["--ray-direct"], "goes with --ray"),
        (["--ray", "auto"], "kerndex's ray extra"),
    ]:
        assert phrase in cli("serve", registry_path, "--port", 0, *options, PYTHONPATH=path).stderr
