"""A Llama-style language model as one pipeline of std kernels, with its weights resident on the session's device."""

import numpy as np

LAYER_WEIGHTS = {
    "attention_norm": "input_layernorm",
    "wq": "self_attn.q_proj",
    "wk": "self_attn.k_proj",
    "wv": "self_attn.v_proj",
    "wo": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "wgate": "mlp.gate_proj",
    "wup": "mlp.up_proj",
    "wdown": "mlp.down_proj",
}


class Llama:
    def __init__(self, session, config, tensors, capacity):
        """`config` and `tensors` are as Hugging Face stores them. `capacity` is the most tokens that it will see."""
        self.capacity, self.past = capacity, 0
        layers, kv_heads = config["num_hidden_layers"], config["num_key_value_heads"]
        d = config["hidden_size"] // config["num_attention_heads"]
        angles = np.arange(capacity, dtype=np.float32)[:, None] * frequencies(config["rope_theta"], d)
        arrays = {"table": tensors["model.embed_tokens.weight"], "norm": tensors["model.norm.weight"]}
        arrays |= {"cosines": np.cos(angles), "sines": np.sin(angles)}
        # A pipeline takes at most 128 arguments, so the layers' weights are stacked, and each stage takes its row.
        for name, stored in LAYER_WEIGHTS.items():
            arrays[name] = np.stack([tensors[f"model.layers.{i}.{stored}.weight"] for i in range(layers)])
        self._resident = {name: session.put(array.astype(np.float32)) for name, array in arrays.items()}
        args = [f"{name}: in f32{list(buffer.shape)}" for name, buffer in self._resident.items()]
        for name in ("keys", "values"):
            self._resident[name] = session.zeros((layers, capacity, kv_heads, d), "f32")
            args.append(f"{name}: inout f32{list(self._resident[name].shape)}")
        # The position is data, not a scalar, so every step after the prompt is the very same call: one CUDA graph.
        args += ["step: in i64[2 * t]", "t: u32", f"logits: out f32[last, {config['vocab_size']}]"]
        self._vocab = config["vocab_size"]
        self._forward = session.pipeline(
            target="llama", args=args, scratch=scratch(config), stages=[*stages(config)], where=["last <= t"],
            bounds={"t": {"min": 1}},
        )  # fmt: skip

    def __call__(self, ids, last=1):
        """Takes in the next tokens. Returns the logits that follow each of the `last` of them."""
        if self.past + len(ids) > self.capacity:
            raise ValueError(f"the model was given room for {self.capacity} tokens")
        step = np.array([*ids, *range(self.past, self.past + len(ids))], np.int64)
        self.past += len(ids)
        logits = np.empty((last, self._vocab), np.float32)
        self._forward(step=step, t=len(ids), logits=logits, **self._resident)
        return logits

    def greedy(self, prompt):
        """The likeliest token after the prompt, and so on."""
        self.past, ids = 0, prompt
        while True:
            yield (token := int(self(ids)[0].argmax()))
            ids = [token]


def frequencies(theta, d):
    return 1 / np.float32(theta) ** (np.arange(0, d, 2, dtype=np.float32) / d)


def scratch(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    d = width // config["num_attention_heads"]
    kv = config["num_key_value_heads"] * d
    widths = {"x": width, "normed": width, "q": width, "k": kv, "v": kv, "mixed": width, "gate": inner, "up": inner}
    return [f"{name}: f32[t, {size}]" for name, size in {**widths, "cos": d // 2, "sin": d // 2}.items()]


def stages(config):
    def stage(name, **args):
        return {"kernel": f"std.{name}.v1", "args": args}

    heads, kv_heads, eps = config["num_attention_heads"], config["num_key_value_heads"], config["rms_norm_eps"]
    d = config["hidden_size"] // heads
    q, mixed, k, v = (
        f"{name} as [t, {n}, {d}]" for name, n in (("q", heads), ("mixed", heads), ("k", kv_heads), ("v", kv_heads))
    )
    gate, up = (f"{name} as [t * {config['intermediate_size']}]" for name in ("gate", "up"))

    yield stage("embedding", table="table", ids="step[:t]", y="x")
    yield stage("embedding", table="cosines", ids="step[t:]", y="cos")
    yield stage("embedding", table="sines", ids="step[t:]", y="sin")
    for i in range(config["num_hidden_layers"]):
        yield stage("rms_norm", x="x", weight=f"attention_norm[{i}]", y="normed", eps=eps)
        yield from (stage("linear", x="normed", weight=f"w{name}[{i}]", y=name) for name in "qkv")
        yield from (stage("rotary", x=each, cos="cos", sin="sin", y=each) for each in (q, k))
        caches = {"keys": f"keys[{i}]", "values": f"values[{i}]", "past": "step[t:t + 1]"}
        yield stage("cached_attention", q=q, k=k, v=v, **caches, y=mixed, scale=d**-0.5, causal=True)
        yield stage("linear", x="mixed", weight=f"wo[{i}]", residual="x", y="x")
        yield stage("rms_norm", x="x", weight=f"mlp_norm[{i}]", y="normed", eps=eps)
        yield from (stage("linear", x="normed", weight=f"w{name}[{i}]", y=name) for name in ("gate", "up"))
        yield stage("silu", x=gate, y=gate)
        yield stage("mul", a=gate, b=up, y=gate)
        yield stage("linear", x="gate", weight=f"wdown[{i}]", residual="x", y="x")
    yield stage("rms_norm", x="x[t - last:]", weight="norm", y="normed[:last]", eps=eps)
    yield stage("linear", x="normed[:last]", weight="table", y="logits")
