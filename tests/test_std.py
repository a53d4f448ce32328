"""The standard library, against numpy and PyTorch, through the gate, and as a language model."""

import math
import re
import subprocess
import sys
import warnings
from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import EXAMPLES, cli, serving

import kerndex
from kerndex.registry.toolchain import find_nvcc

generator = np.random.default_rng(0)
erf = np.vectorize(math.erf)


@pytest.fixture(scope="session")
def std_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("std")
    assert cli("build", "std", cwd=folder).returncode == 0
    assert bool(kerndex.open(folder / "std.kdx").find("std.add", 1, "cuda")) == bool(find_nvcc())
    return folder / "std.kdx"


@pytest.fixture(scope="session")
def std(std_path, backend):
    session = kerndex.open(std_path).on(backend)
    return lambda name, *args, **kwargs: session.kernel(f"std.{name}")(*args, **kwargs)


def normal(*shape):
    return generator.standard_normal(shape, np.float32)


@pytest.mark.parametrize("precision", ["f32"])
def test_the_whole_library_passes_the_gate(std_path, backend, precision):
    certificate = kerndex.conform(std_path, backend, size=2 << 20, strict=True)
    assert [each for each in certificate["results"] if each["status"] not in ("passed", "reference")] == []
    passed = {each["kernel"] for each in certificate["results"] if each["status"] == "passed"}
    public = {key.name for key in kerndex.open(std_path).keys() if not re.match(r"std\.(ref|parts)\.", key.target)}  # noqa: SIM118
    assert (public - passed <= {"std.cached_attention.v1"}, len(public)) == (True, 41)
    assert not any(each["left_out"] for each in certificate["results"])


POINTWISE = {
    **{name: getattr(np, name) for name in ("add", "abs", "sqrt", "exp", "log", "floor", "ceil", "round", "tanh")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "neg": np.negative,
    "erf": erf,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_ops_over_all_magnitudes_and_special_values(std, name):
    special = np.array(
        [0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, 1e-40, 88.7, -100, 2**24, np.inf, -np.inf, np.nan]
    )
    anything = generator.integers(2**32, size=50_000, dtype=np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        a = np.concatenate([special.repeat(len(special)), anything, 3 * normal(50_000)], dtype=np.float32)
        b = np.concatenate([np.tile(special, len(special)), normal(50_000), 9 * normal(50_000)], dtype=np.float32)
        inputs = (a, b) if name in ("add", "sub", "mul", "div", "pow") else (a,)
        expected = POINTWISE[name](*(each.astype(np.float64) for each in inputs)).astype(np.float32)
    assert_allclose(std(name, *inputs), expected, 5e-7, {"gelu": 5e-7, "silu": 1e-35}.get(name, 1e-38))


def test_clip_leaky_relu_and_an_output_too_large_for_the_cache(std):
    x = normal((1 << 22) + 21)[1:]
    assert_array_equal(std("clip", x, y=np.empty_like(x, shape=len(x) + 3)[3:], low=-1, high=0.5), np.clip(x, -1, 0.5))
    assert_array_equal(std("leaky_relu", x, slope=0.25), np.where(x > 0, x, x / 4))
    square = x[: 2051 * 2045].reshape(2051, 2045)
    assert_array_equal(std("transpose", square), square.T)
    assert_array_equal(std("concat", square, square[:, :7]), np.hstack([square, square[:, :7]]))
    assert_allclose(std("rms_norm", square, eps=0), square / np.sqrt((square**2).mean(1, keepdims=True)), 1e-5)


@pytest.mark.parametrize("shape", [(3, 1), (5, 577), (2, 40_001)])
def test_rows(std, shape):
    x, weight, bias = 3 * normal(*shape), normal(shape[1]), normal(shape[1])
    wide, masked = x.astype(np.float64), np.where(np.arange(shape[1]) % 3 == 1, -np.inf, x + 1000).astype(np.float32)
    for given in (x, masked):
        shifted = given.astype(np.float64) - given.max(1, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
        assert_allclose(std("log_softmax", given), logs, 1e-6, 1e-5)
        assert_allclose(std("softmax", given), np.exp(logs), 1e-5)
    centred = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    assert_allclose(std("layer_norm", x, weight, bias, eps=1e-5), centred * weight + bias, 1e-5, 1e-5)
    assert_allclose(std("layer_norm", x + 1000, eps=1e-5), centred, 0, 1e-3)
    assert_allclose(
        std("rms_norm", x, weight, eps=1e-5), wide / np.sqrt((wide**2).mean(1, keepdims=True) + 1e-5) * weight, 1e-5
    )


@pytest.mark.parametrize("shape", [(7, 5, 1), (2, 1000, 3), (1, 300, 2500), (1, 3_000_001, 1)])
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_reductions(std, name, shape):
    x = normal(*shape) + 2
    x[1:2, 1] = np.nan
    assert_allclose(std(name, x), getattr(np, name)(x.astype(np.float64), 1), 2e-6)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 70, 577), (200, 131, 259), (17, 5, 0)])
def test_products(std, m, n, k):
    a, b, c, bias = normal(m, k), normal(k, n), normal(m, n), normal(n)
    product = a.astype(np.float64) @ b
    assert_allclose(std("matmul", a, b), product, 1e-5, 1e-4)
    assert_allclose(std("gemm", a, b, c.copy(), 2, -0.5), 2 * product - c / 2, 1e-5, 2e-4)
    assert_allclose(std("gemm", a, b, c * np.nan, 1, 0), product, 1e-5, 1e-4)
    assert_allclose(std("linear", a, b.T, bias, c), product + bias + c, 1e-5, 1e-4)


@pytest.mark.parametrize(
    ("stride", "pad", "dilation", "groups"),
    [((1, 1), (0, 0), (1, 1), 1), ((2, 3), (1, 4), (3, 2), 2), ((1, 2), (2, 0), (1, 1), 6)],
)
def test_conv2d(std, stride, pad, dilation, groups):
    x, weight, bias = normal(2, 6, 19, 23), normal(12, 6 // groups, 3, 2), normal(12)
    padded = np.pad(x, [(0, 0), (0, 0), pad[:1] * 2, pad[1:] * 2]).astype(np.float64)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2 * dilation[0] + 1, dilation[1] + 1), (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    grouped = windows.reshape(2, groups, -1, *windows.shape[2:]), weight.reshape(groups, -1, *weight.shape[1:])
    expected = np.einsum("bgchwrs,gocrs->bgohw", *grouped).reshape(2, 12, *windows.shape[2:4]) + bias[:, None, None]
    assert_allclose(std("conv2d", x, weight, bias, None, *stride, *pad, *dilation, groups), expected, 1e-5, 1e-5)


def test_an_id_out_of_range_gives_zeros(std):
    table, ids = normal(9, 6), np.array([8, 0, 9, -1, 2**32 + 1, -(2**63), 2**63 - 1])
    assert_array_equal(std("embedding", table, ids), np.vstack([table[[8, 0]], np.zeros((5, 6))]))


def test_rotary(std):
    x, angles = normal(5, 3, 10), normal(5, 5)
    turned = (x[..., :5] + 1j * x[..., 5:]) * np.exp(1j * angles[:, None])
    assert_allclose(std("rotary", x, np.cos(angles), np.sin(angles)), np.dstack([turned.real, turned.imag]), 0, 1e-6)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "d"), [(2, 2, 7), (9, 3, 64), (4, 1, 256)])
def test_attention_at_once_and_through_the_cache(std, heads, kv_heads, d, causal):
    q, k, v = normal(300, heads, d), normal(300, kv_heads, d), normal(300, kv_heads, d)
    keys, values = (each.repeat(heads // kv_heads, 1).astype(np.float64) for each in (k, v))
    weights = np.exp(np.einsum("thd,shd->hts", q, keys) / d**0.5) * (np.tri(300) if causal else 1)
    expected = np.einsum("hts,shd->thd", weights / weights.sum(2, keepdims=True), values)
    options = {"scale": d**-0.5, "causal": causal}
    assert_allclose(std("attention", q, k, v, **options), expected, 0, 1e-5)
    assert_allclose(std("attention", q[290:], k, v, **options), expected[290:], 0, 1e-5)
    caches = [np.full((310, kv_heads, d), np.nan, np.float32) for _ in range(2)]
    for start, end in ((0, 280), (280, 281), (281, 300)):
        *_, y = std("cached_attention", q[start:end], k[start:end], v[start:end], *caches, np.array([start]), **options)
    assert_allclose(y, expected[281:], 0, 1e-5)
    for past in (-1, 310, 2**63 - 1, -(2**63)):
        std("cached_attention", q[:2], k[:2], v[:2], *caches, np.array([past]), **options)
    assert_array_equal(caches[0], np.concatenate([k, np.full((10, kv_heads, d), np.nan)]))


@pytest.fixture(scope="module")
def smollm():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        yield __import__("smollm")


def test_the_model_gives_the_logits_and_32_greedy_tokens_of_transformers(std_path, backend, smollm):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    try:
        config, tensors, tokenizer = smollm.load()
        peer = transformers.AutoModelForCausalLM.from_pretrained(smollm.MODEL, dtype=torch.float32)
        prompt = smollm.encode(tokenizer, question := "Why is the sky blue?")
        chat = transformers.AutoTokenizer.from_pretrained(smollm.MODEL)
        assert prompt == chat.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_dict=False
        )
    except (OSError, ImportError):
        warnings.warn("the model's weights cannot be had, so its architecture is tested on random ones", stacklevel=1)
        config, tensors, prompt = smollm.ARCHITECTURE, smollm.random_tensors(smollm.ARCHITECTURE), [*range(100, 136)]
        peer = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).eval()
        peer.load_state_dict({name: torch.from_numpy(each) for name, each in tensors.items()}, strict=False)
    with torch.inference_mode():
        expected = peer.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=32)[0].tolist()
        logits = peer(torch.tensor([expected])).logits[0].numpy()
    with serving(std_path) as server, kerndex.connect(server.url, backend) as remote:
        for session in (kerndex.open(std_path).on(backend), remote):
            model = smollm.Llama(session, config, tensors, len(expected))
            ours = [model(prompt, last=len(prompt)), *(model([token]) for token in expected[len(prompt) :])]
            assert_allclose(np.concatenate(ours), logits, 0, 1e-3)
            assert [*prompt, *islice(model.greedy(prompt), 32)] == expected


def test_the_example_runs_without_the_weights(std_path, backend):
    command = [
        sys.executable,
        EXAMPLES / "smollm.py",
        std_path,
        "--backend",
        backend,
        "--random-weights",
        "--tokens",
        "4",
    ]
    assert re.search(
        r"(?s)seeded random weights.*4 tokens.*tokens per second", subprocess.check_output(command, text=True)
    )
