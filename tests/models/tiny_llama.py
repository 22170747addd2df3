"""A Llama with random weights, small enough to make in a test, and a stand-in for the hub that serves it."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

for package in ("xllamacpp", "gguf", "safetensors", "ml_dtypes", "huggingface_hub"):
    pytest.importorskip(package, reason="the local-chat extra is not installed")

WIDTH, HEADS, SHARED_HEADS, HEAD = 64, 4, 2, 16
SPECIAL = ["<unk>", "<s>", "</s>"]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def tokenizer(family):
    """Every byte is a token, and so are "12" and "hi"."""
    if family == "llama2":
        words, steps = [*(f"<0x{byte:02X}>" for byte in range(256)), "12", "hi", *"▁12hi"], []
    else:
        shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
        words = [*map(chr, shown), *(chr(256 + at) for at in range(256 - len(shown))), "12", "hi"]
        first = {"type": "Split", "pattern": {"Regex": LLAMA_3_WORDS}}
        steps = [{"type": "Digits"} if family == "smollm" else first, {"type": "ByteLevel"}]
    vocab = {word: at for at, word in enumerate([*SPECIAL, *words])}
    return {
        "added_tokens": [{"id": at, "content": word, "special": True} for at, word in enumerate(SPECIAL)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if steps else None,
        "model": {"type": "BPE", "vocab": vocab, "merges": ["1 2", "h i"], "byte_fallback": not steps},
    }


def write_llama(folder, family="smollm", seed=0, **config):
    """Gives the weights. They are in two files, in bfloat16."""
    from ml_dtypes import bfloat16
    from safetensors.numpy import save_file

    shapes = {
        "model.embed_tokens": (272, WIDTH),
        "lm_head": (272, WIDTH),
        "model.norm": (WIDTH,),
        "model.layers.0.input_layernorm": (WIDTH,),
        "model.layers.0.post_attention_layernorm": (WIDTH,),
        **{f"model.layers.0.self_attn.{each}_proj": (WIDTH, WIDTH) for each in "qo"},
        **{f"model.layers.0.self_attn.{each}_proj": (SHARED_HEADS * HEAD, WIDTH) for each in "kv"},
        **{f"model.layers.0.mlp.{each}_proj": (WIDTH, WIDTH) for each in ("gate", "up", "down")},
    }
    random = np.random.default_rng(seed)
    weights = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.2, shape).astype(bfloat16)
        for name, shape in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    for at in (0, 1):
        save_file(dict(list(weights.items())[at::2]), folder / f"model-0000{at + 1}-of-00002.safetensors")
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "vocab_size": 272}
    sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": SHARED_HEADS}
    usual = {"model_type": "llama", "max_position_embeddings": 1024, "rms_norm_eps": 1e-5, "rope_theta": 100}
    files = {
        "config.json": sizes | usual | config,
        "tokenizer.json": tokenizer(family),
        "tokenizer_config.json": {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": "</s>"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return {name.split(".")[-2]: each.astype(np.float64) for name, each in weights.items()}


def next_token_logprobs(weights, ids, frequencies):
    """Llama's forward pass, in the layout of the safetensors."""

    def normed(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights[name]

    def heads(name):
        split = (given @ weights[name].T).reshape(len(ids), -1, HEAD).swapaxes(0, 1)
        return split.repeat(HEADS // len(split), axis=0)

    def rotated(x):
        turned = (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    angles = np.outer(np.arange(len(ids)), frequencies)
    states = weights["embed_tokens"][ids]
    given = normed(states, "input_layernorm")
    scores = np.exp(rotated(heads("q_proj"))[:, -1:] @ rotated(heads("k_proj")).swapaxes(1, 2) / HEAD**0.5)
    last = states[-1] + weights["o_proj"] @ (scores / scores.sum(-1, keepdims=True) @ heads("v_proj")).ravel()
    inner = normed(last, "post_attention_layernorm")
    gate = weights["gate_proj"] @ inner
    last = last + weights["down_proj"] @ (gate / (1 + np.exp(-gate)) * (weights["up_proj"] @ inner))
    logits = weights["lm_head"] @ normed(last, "norm")
    return logits - np.log(np.exp(logits).sum())


@contextmanager
def serving_hub(folder):
    """Serves `folder` as every repository. Gives its address, and the names of the files that it has sent."""
    sent = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            if is_listing := self.path.startswith("/api/"):
                files = [
                    {"type": "file", "path": each.name, "size": 1, "oid": "0"} for each in folder.iterdir()
                ]
            body = json.dumps(files).encode() if is_listing else (folder / name).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()
            if self.command == "GET":
                sent.append("listing" if is_listing else name)
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", sent
        server.shutdown()
