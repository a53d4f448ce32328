"""The small project that `kerndex init` makes, and that `kerndex doctor` tries this machine with."""

SOURCES = {
    "saxpy.c": """\
#include <stdint.h>

void saxpy(const float* x, float* y, uint32_t n, float a) {
  for (uint32_t i = 0; i < n; i++) y[i] += a * x[i];
}
""",
    "saxpy.cu": """\
extern "C" __global__ void saxpy(const float* x, float* y, unsigned n, float a) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}
""",
}
KERNEL = "demo.saxpy.v1"

_HEAD = """\
[[kernel]]
target = "demo.saxpy"
version = 1
doc = "y += a * x"
args = ["x: in f32[n]", "y: inout f32[n]", "n: u32", "a: f32"]
grid = ["ceil_div(n, 256)"]
block = [256]

[[kernel.build]]
format = "cpu_object"
source = "saxpy.c"
entry = "saxpy"
"""


def manifest(cuda: dict[str, str], has_nvcc: bool) -> str:
    """`cuda` has an architecture for each format. Without nvcc, those builds are commented out."""
    text = "".join(
        f'\n[[kernel.build]]\nformat = "{format}"\nsource = "saxpy.cu"\nentry = "saxpy"\narch = "{arch}"\n'
        for format, arch in cuda.items()
    )
    if not has_nvcc:
        text = "\n# This needs nvcc, which was not found.\n" + "".join(
            f"# {line}\n" for line in text.splitlines() if line
        )
    return _HEAD + text
