"""Turns a GGUF's keys into the config.json that they came from."""

from collections.abc import Mapping

from tilewright.llm.loading.file_tensor import FileTensor
from tilewright.llm.loading.gguf.architectures import ARCHITECTURES
from tilewright.llm.loading.gguf.architectures.common import Architecture, Values
from tilewright.llm.loading.gguf.header import Metadata
from tilewright.llm.loading.gguf.keys import Keys
from tilewright.llm.models.config import Config
from tilewright.ops.attention.contract import MAX_DIM


def read_hparams(keys: Config, metadata: Metadata, tensors: Mapping[str, FileTensor]) -> tuple[Architecture, Config]:
    if metadata.get("general.type") == "adapter":
        raise keys.error("this is a LoRA adapter, and not a whole model; llama-export-lora merges it into one")
    name = keys.choice("general.architecture", ARCHITECTURES, "architecture")
    model, architecture = Keys(keys, name, tensors), ARCHITECTURES[name]
    if not model.flag("attention.causal", True):
        raise keys.error("attention is not causal, so this is an embedding model, which cannot generate text")
    values = _common(model, metadata.lengths.get("tokenizer.ggml.tokens", 0), architecture)
    values |= {"model_type": architecture.model_type, "rope_scaling": architecture.rotary(model, values["head_dim"])}
    values |= architecture.settings(model, values)
    model.refuse_unread()
    return architecture, Config(keys.path, values)


def _common(model: Keys, token_count: int, architecture: Architecture) -> Values:
    is_gemma = architecture.model_type.startswith("gemma")
    blocks, width = map(model.count, ("block_count", "embedding_length"))
    # The last blocks may draft further tokens, and take no part in the logits.
    drafting = int(model.optional("nextn_predict_layers") or 0)
    layers = blocks - drafting
    if f"blk.{layers - 1}.attn_norm.weight" not in model.tensors or layers > len(model.tensors):
        raise model.error(f"{model.full('block_count')} is {blocks}, and blk.{layers - 1} has no attn_norm.weight")

    def of_all_layers(key: str, unset: int = 0) -> int | None:
        counts = [count for count in model.layer_counts(key, layers, unset) if count]
        if len(set(counts)) > 1 and not architecture.varies_by_layer:
            raise model.error(f"{model.full(key)} differs between layers, which this architecture's may not")
        return counts[0] if counts else None

    heads = of_all_layers("attention.head_count") or model.count("attention.head_count")
    head_dim = model.count(architecture.head_dim_key, width // heads)
    if head_dim > MAX_DIM:
        raise model.error(f"a head has {head_dim:,} channels, past the limit of {MAX_DIM}")
    if "token_embd.weight" not in model.tensors:
        raise model.error("the tensor token_embd.weight is missing")
    vocab_size = model.tensors["token_embd.weight"].shape[0]
    # Ollama's Gemma 3 lists an image token that has no embedding, and may leave out the norms' epsilon.
    if token_count > vocab_size + is_gemma:
        raise model.error(f"the count of tokens is {token_count}, and token_embd.weight has {vocab_size} rows")
    # Nemotron-H's goes by LayerNorm's name.
    epsilon = 1e-6 if is_gemma else model.optional("attention.layer_norm_epsilon")
    return {
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": of_all_layers("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": drafting,
        "num_attention_heads": heads,
        "num_key_value_heads": of_all_layers("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": model.count("context_length"),
        "rms_norm_eps": model.number("attention.layer_norm_rms_epsilon", epsilon),
        "rope_theta": model.number("rope.freq_base", 1e4),
        "sliding_window": None,
        "is_gguf": True,
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "attention_bias": "blk.0.attn_output.bias" in model.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in model.tensors,
    }
