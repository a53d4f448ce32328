"""Asks SmolLM2-135M-Instruct a question, on std kernels alone. It needs the `model` extra, and `kerndex build std`."""

import argparse
import json
import sys
import time
from itertools import islice, takewhile
from pathlib import Path

import ml_dtypes  # noqa: F401  The weights are stored as bfloat16, which numpy knows only through this.
import numpy as np
from llama import LAYER_WEIGHTS, Llama

import kerndex

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
}
END = 2


def load(model=MODEL):
    """The configuration, the tensors and the tokenizer, from a folder or from Hugging Face."""
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = (
        Path(model)
        if Path(model).is_dir() or model.startswith(("/", "."))
        else Path(snapshot_download(model, allow_patterns=files))
    )
    config = json.loads((folder / files[0]).read_bytes())
    is_plain = not any(config.get(name) for name in ("rope_scaling", "attention_bias", "mlp_bias"))
    if config.get("model_type") != "llama" or not config.get("tie_word_embeddings") or not is_plain:
        raise ValueError(f"{model} is not built as SmolLM2 is")
    return config, load_file(folder / files[1]), Tokenizer.from_file(str(folder / files[2]))


def random_tensors(config, seed=0):
    generator, width, inner = np.random.default_rng(seed), config["hidden_size"], config["intermediate_size"]
    kv = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = [(width,), (width, width), (kv, width), (kv, width), (width, width), (width,)]
    layer += [(inner, width), (inner, width), (width, inner)]
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in zip(LAYER_WEIGHTS.values(), layer, strict=True)}
    return {
        f"{name}.weight": generator.standard_normal(shape, np.float32) * width**-0.5 + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def encode(tokenizer, question):
    turns = {"system": "You are a helpful AI assistant named SmolLM, trained by Hugging Face", "user": question}
    chat = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns.items())
    return tokenizer.encode(f"{chat}<|im_start|>assistant\n").ids


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a registry with the standard library, or the URL of a server that has it")
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--backend", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    parser.add_argument("--model", default=MODEL, help="a folder with the model's files, in place of a download")
    parser.add_argument("--random-weights", action="store_true", help="where the real ones cannot be had")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    is_server = "://" in options.source and not options.source.endswith(".kdx")
    opened = (
        kerndex.connect(options.source, options.backend)
        if is_server
        else kerndex.open(options.source).on(options.backend)
    )
    if options.random_weights:
        print("These are seeded random weights in the model's architecture, so the answer is only token numbers.")
        config, tensors, tokenizer, prompt = ARCHITECTURE, random_tensors(ARCHITECTURE), None, [*range(100, 132)]
    else:
        try:
            config, tensors, tokenizer = load(options.model)
        except Exception as error:
            sys.exit(f"cannot load {options.model}: {error}\n--random-weights does without it")
        prompt = encode(tokenizer, options.question)

    with opened as session:
        model = Llama(session, config, tensors, len(prompt) + options.tokens)
        answer, times = [], [time.perf_counter()]
        for token in takewhile(lambda token: token != END, islice(model.greedy(prompt), options.tokens)):
            answer.append(token)
            times.append(time.perf_counter())
    print(tokenizer.decode(answer) if tokenizer else answer)
    if len(answer) > 1:
        rate = (len(answer) - 1) / (times[-1] - times[1])
        print(f"\n{len(answer)} tokens: the first after {times[1] - times[0]:.2f} s, then {rate:.0f} tokens per second")


if __name__ == "__main__":
    try:
        main()
    except kerndex.Error as error:
        sys.exit(f"error ({error.code}): {error}")
