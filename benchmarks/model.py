"""Greedy decoding with SmolLM2-135M on std kernels, beside transformers' eager mode in f32."""

import sys
import time
from itertools import islice

import numpy as np
import torch
import transformers

import kerndex
from benchmarks.harness import EXAMPLES, serving
from benchmarks.timing import Row, race

sys.path.append(str(EXAMPLES))
import smollm
from llama import Llama

TOKENS = 64


def run(folder):
    backend = "cuda" if torch.cuda.is_available() else "cpu"
    kerndex.build("std", path := folder / "std.kdx", formats=[] if backend == "cuda" else ["cpu_object"])
    try:
        config, tensors, tokenizer = smollm.load()
        label, prompt = "real weights", smollm.encode(tokenizer, "Why is the sky blue?")
    except Exception:
        config, tensors = smollm.ARCHITECTURE, smollm.random_tensors(smollm.ARCHITECTURE)
        label, prompt = "random weights", [*range(100, 136)]
    peer = in_transformers(config, tensors).to(backend)
    with serving(path) as (url, _), kerndex.connect(url, backend) as remote:
        sessions = {"local": kerndex.open(path).on(backend), "remote": remote}
        models = {name: Llama(each, config, tensors, len(prompt) + TOKENS + 1) for name, each in sessions.items()}
        decoders = {name: model.greedy for name, model in models.items()} | {"peer": lambda ids: greedy(peer, ids)}
        answers, seconds, firsts = {}, {name: [] for name in decoders}, {name: [] for name in decoders}

        def side(name):
            def decode(calls):
                tokens, started = decoders[name](prompt), time.perf_counter()
                first, middle = next(tokens), time.perf_counter()
                answers[name] = [first, *islice(tokens, TOKENS)]
                seconds[name].append(time.perf_counter() - middle)
                firsts[name].append(middle - started)

            return decode

        race({name: side(name) for name in decoders}, 1, rounds=3)
    assert answers["local"] == answers["remote"] == answers["peer"]
    rates = {name: TOKENS / np.median(each[1:]) for name, each in seconds.items()}
    for name in sessions:
        work, goal = f"tokens on {backend}, {name}, {label}", 10 if backend == "cuda" else 1
        yield Row(work, rates[name], "transformers, eager", rates["peer"], "/s", at_least=goal)
    ours, theirs = (np.median(firsts[name][1:]) * 1e3 for name in ("local", "peer"))
    yield Row(f"the prompt of {len(prompt)} tokens, local", ours, "transformers, eager", theirs, "ms")


def in_transformers(config, tensors):
    settings = transformers.LlamaConfig(**{name: config[name] for name in smollm.ARCHITECTURE})
    model = transformers.LlamaForCausalLM(settings).float().eval()
    weights = {name: torch.from_numpy(array.astype(np.float32)) for name, array in tensors.items()}
    model.load_state_dict({**weights, "lm_head.weight": weights["model.embed_tokens.weight"]})
    return model


@torch.inference_mode()
def greedy(model, ids):
    """A bare loop with the key-value cache, which spares it the overhead of `generate`."""
    cache = None
    while True:
        output = model(torch.tensor([ids], device=model.device), past_key_values=cache, logits_to_keep=1)
        cache, ids = output.past_key_values, [int(output.logits[0, -1].argmax())]
        yield ids[0]
