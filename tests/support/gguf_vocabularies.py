"""Small tokenizers of each kind, trained on the texts that the tests then cut."""

import json

import tokenizers
import transformers
from checkpoints import TEMPLATE
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import generate_merges

TEXTS = [
    "Hello, world! It's what they'RE doing; I'LL see.",
    "café naïve Ångström piñata ÉCOLE straße",
    "🙂 👩‍👩‍👧 🇫🇷🇫🇷 ok✅ 你好，世界 привет नमस्ते",  # noqa: RUF001
    "def f(x):\n    if x >= 1000000:\n\t\treturn x**2  # camelCase HTTPServer a/b//\r\n\n\n}",
    " a  b   c    d" + " " * 19 + "e \n  \n ",
    "3 33 333 3333 12345.678 $5+^~| ½",
    "<turn>hi</s> there<think> so <s>",
]
UNSEEN = ["", " ", "\x00\x7f ŉ 𝔘 🦙🦙"]  # noqa: RUF001
DECOMPOSED = "cafe\u0301 A\u030angstro\u0308m"
SIZE = 700

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# As each family's tokenizer.json has it. With no pattern, GPT-2's is built in.
PATTERNS = {
    "gpt-2": None,
    "olmo": None,
    "smollm": None,
    "refact": None,
    "llama-bpe": _WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    "qwen2": _WORDS.replace("DIGITS", r"\p{N}"),
    "tekken": _TEKKEN,
    "gpt-4o": _GPT4O,
}
KINDS = [*PATTERNS, "llama-sentencepiece", "gemma-sentencepiece"]


def save_vocabulary(folder, kind):
    tokenizer = _byte_level(kind) if kind in PATTERNS else _sentencepiece(kind.startswith("llama"))
    tokenizer.add_special_tokens(["<s>", "</s>", "<turn>"])
    tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    if kind not in ("gpt-2", "qwen2", "smollm"):
        start = ("<s>", tokenizer.token_to_id("<s>"))
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[start])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return tokenizer


def _trained(texts, **options):
    """Its merges cross every boundary between words, so that a wrong cut gives other ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(show_progress=False, max_token_length=6, **options)
    tokenizer.train_from_iterator([text for text in texts if "<turn>" not in text], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def _byte_level(kind):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = [to_bytes.pre_tokenize_str(text)[0][0] for text in TEXTS]
    ids, merges = _trained(texts, vocab_size=SIZE - 10, initial_alphabet=to_bytes.alphabet())
    ids["Ġworld"] = ids.get("Ġworld", len(ids))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=kind in ("llama-bpe", "tekken")))
    steps = [pre_tokenizers.Digits(individual_digits=True)] if kind in ("smollm", "refact") else []
    if PATTERNS[kind]:
        steps += [pre_tokenizers.Split(tokenizers.Regex(PATTERNS[kind]), "isolated"), to_bytes]
    else:
        steps += [pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if kind in ("olmo", "qwen2"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(has_prefix):
    """transformers makes the merges, as it does from a tokenizer.model."""
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    ids, _ = _trained([text.replace(" ", "▁") for text in TEXTS], vocab_size=SIZE - 10, special_tokens=fixed)
    scores = [(piece, -id_) for piece, id_ in ids.items() if piece not in fixed]
    merges = generate_merges(ids, scores)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>"])
    spaces = [normalizers.Prepend("▁")] * has_prefix + [normalizers.Replace(" ", "▁")]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)
    return tokenizer
