from gguf_files import common_keys, renamed
from tiny_models import Tiny

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_SETTINGS = {
    "intermediate_size": 96,
    "head_dim": 32,
    "sliding_window": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    # llama.cpp always truncates.
    "rope_parameters": YARN | {"truncate": True},
}


def _gguf(config, saved):
    tensors = {}
    for name, array in saved.items():
        stem, kind = name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"
        if ".experts." not in name:
            tensors[name + ".weight" * name.endswith("sinks")] = array
            continue
        array = array if kind == "bias" else array.swapaxes(1, 2)
        if stem.endswith("down_proj"):
            tensors[f"{stem}.{kind}"] = array
        else:
            for side, role in enumerate(("gate", "up")):
                tensors[f"{stem.replace('gate_up', role)}.{kind}"] = array[:, side::2]
    keys = common_keys(config) | {"expert_feed_forward_length": config["intermediate_size"]}
    keys["rope.scaling.yarn_truncate"] = config["rope_parameters"]["truncate"]
    return "gpt-oss", keys, renamed("gpt-oss", tensors)


MODELS = {"gpt_oss": Tiny("gpt_oss", _SETTINGS, _gguf)}
