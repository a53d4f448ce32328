"""Build the example kernels, serve them, fetch one, and launch them from this process on the server's workers."""

import hashlib
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np

import kerndex

MANIFEST = Path(__file__).with_name("kernels.toml")
KERNDEX = [sys.executable, "-m", "kerndex"]


def build(path):
    try:
        report = kerndex.build(MANIFEST, path)
    except kerndex.Unavailable:
        print("nvcc was not found, so only the CPU kernels are built")
        report = kerndex.build(MANIFEST, path, formats=["cpu_object"])
    print(f"built {report.variants} variants into {path.name}, {report.size:,} bytes")


def fetch(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{url}/v1/kernels/demo.saxpy/1/cpu_object/payload") as response:
        payload = response.read()
    if hashlib.sha256(payload).hexdigest() != kerndex.open(url).find("demo.saxpy", 1, "cpu_object").sha256:
        sys.exit("the payload does not match its digest")
    print(f"fetched demo.saxpy.v1 over HTTP: {len(payload):,} bytes, SHA-256 as recorded")


def launch(url, backend):
    random = np.random.default_rng(0)
    x, y = random.random((2, 100_000), np.float32)
    a, b = random.random((70, 50), np.float32), random.random((50, 90), np.float32)
    with kerndex.connect(url, backend=backend) as remote:
        for name, arguments, expected in [
            ("demo.saxpy", {"x": x, "y": y, "a": 2.0}, y + 2 * x),
            ("demo.sum", {"x": x}, [x.sum(dtype=np.float64)]),
            ("demo.matmul", {"a": a, "b": b}, a @ b),
        ]:
            result = remote.kernel(name)(**arguments)
            np.testing.assert_allclose(result, expected, rtol=1e-5)
            print(f"{backend}: {name} gave {result.ravel()[:3]}, shape {result.shape}, which matches numpy")


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "demo.kdx")
        build(path)
        with subprocess.Popen(
            [*KERNDEX, "serve", path, "--port", "0", "--log-level", "warning"], stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                url = server.stdout.readline().split()[-1]
                print(f"serving at {url}")
                fetch(url)
                launch(url, "cpu")
                try:
                    launch(url, "cuda")
                except kerndex.Unavailable as error:
                    print(f"cuda: not run, there is no GPU to use here ({error})")
            finally:
                server.terminate()
    print("stopped the server")


if __name__ == "__main__":
    main()
