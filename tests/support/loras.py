"""Random LoRA adapters that PEFT saves, with updates large enough to change every logit."""

import peft
import torch
from checkpoints import their_model
from packaging.version import Version
from transformers.conversion_mapping import _MODEL_TO_CONVERSION_PATTERN


def save_lora(base, folder, seed=0, leave_out=("lm_head",), **settings):
    """By default on every linear layer that PEFT and Tilewright both take."""
    model = their_model(base)
    unfit = ("kv_b_proj", "mixer.out_proj", "vision", "audio", *leave_out)
    # Before 0.22, PEFT would adapt the routed experts in place of these.
    is_old = Version(peft.__version__) < Version("0.22")
    if is_old and _MODEL_TO_CONVERSION_PATTERN.get(model.config.model_type) == "qwen2_moe":
        unfit += (".gate_proj", ".up_proj", ".down_proj")
    linears = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    usual = {"r": 4, "lora_alpha": 6, "target_modules": [x for x in linears if not any(word in x for word in unfit)]}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**usual | settings))
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, (0.2 if "lora_B" in name else 1) * parameter.shape[-1] ** -0.5)
    adapted.save_pretrained(folder)
    return folder


def peft_logits(base, lora, tokens, dtype=torch.float32):
    model = their_model(base, dtype)
    with torch.no_grad():
        model = peft.PeftModel.from_pretrained(model, lora) if lora else model
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float().numpy()
