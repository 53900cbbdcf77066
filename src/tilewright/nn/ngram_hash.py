"""The hash of NGramEmbedding. Trained tables depend on every detail of it, so a change needs a new VERSION.

docs/tables.md defines it. The constants come from SHAKE-256, never from a random generator, and every product has
factors of at most 2^31, so nothing overflows int64 and every device and compiler gives the same rows.
"""

import hashlib
from typing import NamedTuple

import numpy as np
import torch

VERSION = 1
KEY_PREFIX = "hash_"
_LOW_BITS = 2**31 - 1
_MIXERS = 0x5BD1E995, 0x27D4EB2F
# Neither -1 nor a row, so that the lookup reports a bad token as it reports a bad index: without waiting for the host.
_BAD_ROW = -2


class HashSettings(NamedTuple):
    seed: int
    signs: int
    orders: tuple[int, ...]

    @property
    def key(self) -> str:
        """The record's name in a state_dict.

        torch.distributed.checkpoint writes into the weight before any module sees what was saved, but it first
        looks up every key. With the settings in the key, it refuses another hash while the weight is still whole.
        """
        return f"{KEY_PREFIX}v{VERSION}_seed{self.seed}_signs{self.signs}_orders{'_'.join(map(str, self.orders))}"

    def record(self, device: torch.device) -> torch.Tensor:
        return torch.tensor([VERSION, self.seed, self.signs, *self.orders], dtype=torch.int64, device=device)

    def objection(self, record: object) -> str | None:
        """Why rows that were saved with `record` cannot be used with these settings, or None if they can."""
        if not isinstance(record, torch.Tensor) or record.dtype != torch.int64 or record.ndim != 1 or not len(record):
            return "the saved hash settings are damaged"
        version, *values = record.tolist()
        if version != VERSION:
            return f"it was saved with hash version {version}, and this release of Tilewright reads version {VERSION}"
        if len(values) < 3:
            return "the saved hash settings are damaged"
        saved = HashSettings(values[0], values[1], tuple(values[2:]))
        changes = [
            f"{name} is {theirs} in the checkpoint and {ours} here"
            for name, theirs, ours in zip(self._fields, saved, self, strict=True)
            if theirs != ours
        ]
        return f"it was saved with another hash: {'; '.join(changes)}" if changes else None

    def multipliers(self, device: torch.device) -> torch.Tensor:
        """`(max(orders), 2, len(orders))`: for each distance back, those of the row hash and of the sign hash."""
        table = np.zeros((max(self.orders), 2, len(self.orders)), np.int64)
        for column, order in enumerate(self.orders):
            words = np.frombuffer(self._stream(f"order {order}", 8 * order), "<u4").reshape(order, 2)
            table[:order, :, column] = words >> 1 | 1
        return torch.from_numpy(table).to(device)

    def sign_pool(self, dim: int, device: torch.device) -> torch.Tensor:
        """`(signs, dim)` int8, each 1 or -1."""
        count = self.signs * dim
        stream = np.frombuffer(self._stream("signs", (count + 7) // 8), np.uint8)
        bits = np.unpackbits(stream, count=count, bitorder="little").astype(np.int8)
        return torch.from_numpy(1 - 2 * bits.reshape(self.signs, dim)).to(device)

    def _stream(self, purpose: str, length: int) -> bytes:
        return hashlib.shake_256(f"tilewright ngram {VERSION} seed {self.seed} {purpose}".encode()).digest(length)


def hash_ngrams(
    tokens: torch.Tensor, document_starts: torch.Tensor | None, multipliers: torch.Tensor, rows: int, signs: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each n-gram's row, which is -1 for a skipped token, and its sign vector's. Both are `(batch, length, orders)`."""
    tokens = tokens.long()
    is_token = tokens >= 0
    continues = is_token if document_starts is None else is_token & ~document_starts
    # Code 0 stands for what lies before a start, and drops out of the xor.
    codes = torch.where(is_token, tokens % _LOW_BITS + 1, 0)
    mixed = codes[..., None, None] * multipliers[0]
    for distance in range(1, len(multipliers)):
        codes = torch.where(continues, torch.nn.functional.pad(codes, (1, 0))[..., :-1], 0)
        mixed = mixed ^ codes[..., None, None] * multipliers[distance]
    # A product's low bits see only the low bits of its factors, which a power-of-two table would otherwise inherit.
    mixed = (mixed & _LOW_BITS) * _MIXERS[0] ^ (mixed >> 31) * _MIXERS[1]
    mixed = mixed ^ mixed >> 31
    no_row = tokens.clamp(min=_BAD_ROW)
    return torch.where(is_token[..., None], mixed[..., 0, :] % rows, no_row[..., None]), mixed[..., 1, :] % signs
