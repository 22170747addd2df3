"""Convert a Llama-family chat model from safetensors to an 8-bit GGUF file, without PyTorch."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tablevault.models.local import read_json, require

EXTRA = "local-chat"
_BLOCK = 32
"""Q8_0 stores a row's weights in blocks of this many."""
_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTERS = {("Digits", "ByteLevel"): "smollm", (_LLAMA_3_WORDS, "ByteLevel"): "llama-bpe"}
"""llama.cpp's name for each sequence of steps that splits a text into words."""


class Conversion:
    """Made from the folder's settings alone, so that a model is refused before its weights are fetched."""

    def __init__(self, folder: Path) -> None:
        """Raises `ValueError` for a model that cannot be converted."""
        self._folder, self._gguf = folder, require("gguf", EXTRA)
        config = self._config = read_json(folder / "config.json")
        rope = self._rope = {**config, **(config.get("rope_parameters") or config.get("rope_scaling") or {})}
        self._scaling = rope.get("rope_type", rope.get("type", "default"))
        is_plain = self._scaling in ("default", "llama3") and not config.get("quantization_config")
        if config.get("model_type") != "llama" or not is_plain:
            raise ValueError("only unquantized Llama-family models are converted; name a GGUF of this one")
        heads = config["num_attention_heads"]
        self._heads = {"q_proj": heads, "k_proj": config.get("num_key_value_heads", heads)}
        self._head_size = config.get("head_dim") or config["hidden_size"] // heads
        writer = self._writer = self._gguf.GGUFWriter(None, "llama")
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(heads)
        writer.add_head_count_kv(self._heads["k_proj"])
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_rope_freq_base(rope.get("rope_theta", 10_000))
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        self._add_tokenizer(read_json(folder / "tokenizer.json"))

    def _add_tokenizer(self, tokenizer: dict[str, Any]) -> None:
        writer, kinds = self._writer, self._gguf.TokenType
        special = self._gguf.SpecialVocab(self._folder, load_merges="model" in tokenizer)
        steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", ())
        splitter = _SPLITTERS.get(tuple(each.get("pattern", {}).get("Regex", each["type"]) for each in steps))
        if not special.chat_template:
            raise ValueError("it has no chat template; name its Instruct or Chat version")
        if not splitter and not tokenizer.get("model", {}).get("byte_fallback"):
            raise ValueError("its tokenizer.json is not like Llama's or SmolLM's; name a GGUF of it")
        tokens = [(f"[PAD{at}]", kinds.UNUSED) for at in range(self._config["vocab_size"])]
        for text, at in tokenizer["model"]["vocab"].items():
            tokens[at] = text, kinds.BYTE if not splitter and text.startswith("<0x") else kinds.NORMAL
        for each in tokenizer["added_tokens"]:
            tokens[each["id"]] = each["content"], kinds.CONTROL if each["special"] else kinds.USER_DEFINED
        writer.add_tokenizer_model("gpt2" if splitter else "llama")
        writer.add_tokenizer_pre(splitter or "default")
        writer.add_token_list([text for text, _ in tokens])
        writer.add_token_types([kind for _, kind in tokens])
        if not splitter:  # SentencePiece merges by score, and numbers its tokens in that order
            writer.add_token_scores([-float(at) for at in range(len(tokens))])
        special.add_to_gguf(writer, quiet=True)

    def write(self, weights: list[Path], target: Path, progress: Any) -> None:
        """`progress` is a tqdm class."""
        gguf, writer = self._gguf, self._writer
        require("ml_dtypes", EXTRA)  # it teaches NumPy bfloat16
        files = [require("safetensors", EXTRA).safe_open(path, "numpy") for path in weights]
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._config["num_hidden_layers"])
        tensors = [(file, name) for file in files for name in file.offset_keys() if "inv_freq" not in name]
        for file, name in progress(tensors, desc="Converting to GGUF"):
            tensor = file.get_tensor(name).astype(np.float32)
            if heads := self._heads.get(name.split(".")[-2]):
                # llama.cpp rotates neighbouring dimensions, and Transformers those half a head apart.
                halves = tensor.reshape(heads, 2, self._head_size // 2, -1)
                tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
            kind = gguf.GGMLQuantizationType["F32" if tensor.ndim < 2 or tensor.shape[1] % _BLOCK else "Q8_0"]
            stored_as = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
            writer.add_tensor(stored_as, gguf.quantize(tensor, kind), raw_dtype=kind)
        if self._scaling == "llama3":
            writer.add_tensor("rope_freqs.weight", self._rope_divisors())
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def _rope_divisors(self) -> NDArray[np.float32]:
        """Llama 3.1 and later slow their low frequencies by `factor`, and blend into the high ones."""
        rope = self._rope
        frequencies = rope["rope_theta"] ** -(np.arange(0, self._head_size, 2) / self._head_size)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        blended = [rope["low_freq_factor"], rope["high_freq_factor"]]
        return np.asarray(1 / np.interp(turns, blended, [1 / rope["factor"], 1]), np.float32)
