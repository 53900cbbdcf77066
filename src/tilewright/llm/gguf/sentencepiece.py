"""SentencePiece's BPE, which joins whichever two neighbours make the piece with the best score."""

from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers

from tilewright.llm.config import Config
from tilewright.llm.gguf.tokens import NORMAL, UNKNOWN, USER_DEFINED, read_list

_SPACE = "▁"
_LONGEST_PIECE = 512  # SentencePiece's own limit
# In all pieces together. Each can make a merge, so this bounds the time and the memory that those take.
_MOST_CHARACTERS = 1 << 23


def sentencepiece_tokenizer(keys: Config, ids: dict[str, int], types: list[int]) -> tuple[Any, bool]:
    """The tokenizer, and whether it adds a start token when the file does not say."""
    scores = read_list(keys, "scores", int | float, len(types), unset=0)
    pieces = {token: float(scores[id_]) for token, id_ in ids.items() if token and types[id_] in (NORMAL, USER_DEFINED)}
    if (longest := max(map(len, pieces), default=0)) > _LONGEST_PIECE:
        raise keys.error(f"a token has a length of {longest}, past the limit of {_LONGEST_PIECE}")
    if (characters := sum(map(len, pieces))) > _MOST_CHARACTERS:
        raise keys.error(f"the tokens have {characters:,} characters in all, past the limit of {_MOST_CHARACTERS:,}")
    # A file that was made from tokenizer.json has no scores, and its ids are in the order of its merges.
    if len({scores[id_] for id_ in ids.values() if types[id_] == NORMAL}) == 1:
        pieces = {token: -ids[token] for token in pieces}
    unknown = next((token for token, id_ in ids.items() if types[id_] == UNKNOWN), None)
    core = tokenizers.Tokenizer(models.BPE(ids, _merges(pieces), unk_token=unknown, fuse_unk=True, byte_fallback=True))

    going_in: list[Any] = [normalizers.Replace(" ", _SPACE)]
    coming_out = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.flag("tokenizer.ggml.add_space_prefix", True):
        going_in.append(normalizers.Prepend(_SPACE))
        coming_out.append(decoders.Strip(" ", left=1))
    core.normalizer, core.decoder = normalizers.Sequence(going_in), decoders.Sequence(coming_out)
    return core, True


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Every way to make each piece from two others, best first.

    SentencePiece breaks ties from the left. Putting the longer left half first does the same to a run of spaces.
    """
    pairs: list[tuple[str, str]] = []
    pair_scores, left_lengths = [], []
    # In sorted order, the pieces that one starts with are a stack, and only its endings need looking up.
    starts: list[str] = []
    for piece in sorted(scores):
        while starts and not piece.startswith(starts[-1]):
            starts.pop()
        score = scores[piece]
        for left in starts:
            if (right := piece[len(left) :]) in scores:
                pairs.append((left, right))
                pair_scores.append(score)
                left_lengths.append(len(left))
        starts.append(piece)
    order = np.lexsort((np.negative(left_lengths), np.negative(pair_scores)))
    return [pairs[index] for index in order.tolist()]
