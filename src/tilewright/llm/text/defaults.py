"""What a checkpoint asks of generation, and how a call's options go over that."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, cast

from tilewright.llm.text.bans import BAN_KEYS
from tilewright.llm.text.options import Options, checked

DEFAULT_MAX_TOKENS = 256
# These change a reply only when it is sampled.
SAMPLING_ONLY = ("typical_p", "top_h", "epsilon_cutoff", "eta_cutoff", "xtc_probability", "mirostat", "sequence")


def with_defaults(options: Mapping[str, Any], defaults: Mapping[str, Any], vocab_size: int) -> Options:
    """`defaults` has options, bans, and the settings that Tilewright cannot apply, which are refused here."""
    given = checked(options, vocab_size)
    usual = checked({key: x for key, x in defaults.items() if key in Options.__annotations__}, vocab_size)
    merged = {"max_tokens": DEFAULT_MAX_TOKENS, **usual, **given}
    bias = merged["logit_bias"] = {**(usual.get("logit_bias") or {}), **(given.get("logit_bias") or {})}
    if len(bias) == vocab_size and max(bias.values()) == -math.inf:
        raise ValueError("generate: logit_bias forbids every token")
    for key in sorted(defaults.keys() - Options.__annotations__.keys() - set(BAN_KEYS)):
        if merged["max_tokens"] != 0 and (merged.get("temperature") or key not in SAMPLING_ONLY):
            raise ValueError(
                f"the checkpoint sets {key} to {reprlib.repr(defaults[key])}, which Tilewright cannot apply; to go "
                f"without, remove it from the checkpoint's generation settings, or del model.defaults[{key!r}]"
            )
    return cast(Options, merged)
