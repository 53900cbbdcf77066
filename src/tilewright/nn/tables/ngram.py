"""An embedding of the last few tokens, through a hash.

docs/formats.md defines the hash. Trained tables depend on every detail of it, so a change needs a new VERSION. Its
constants come from SHAKE-256, never from a random generator, and every product has factors of at most 2^31, so nothing
overflows int64 and every device and compiler gives the same rows.
"""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from tilewright.nn.tables.embedding import ShardableTable
from tilewright.ops._common.operands import common_backend, require_axes, require_count, require_indices, require_shape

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

    def mismatch(self, record: object) -> str | None:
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


class NGramEmbedding(ShardableTable):
    """`Σ_n weight[row(last n tokens)] * pool[sign(last n tokens)]`, over the `orders` n.

    The pool has `signs` fixed vectors of ±1, so n-grams that share a row still get nearly orthogonal vectors. `seed`
    picks the hashes and the pool. `group` shards the table as `ShardedEmbedding` does; None keeps it whole.
    """

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        orders: Iterable[int] = (2, 3),
        signs: int = 8192,
        seed: int = 0,
        group: dist.ProcessGroup | None = None,
        offload: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        settings = _checked_settings(orders, signs, seed)
        super().__init__(rows, dim, group, offload, dtype, device)
        self.hash = settings
        self._build_hash()
        self.register_buffer(settings.key, settings.record(self.weight.device))
        self.reset_parameters()

    @property
    def orders(self) -> tuple[int, ...]:
        return self.hash.orders

    @property
    def signs(self) -> int:
        return self.hash.signs

    @property
    def seed(self) -> int:
        return self.hash.seed

    def forward(self, tokens: torch.Tensor, document_starts: torch.Tensor | None = None) -> torch.Tensor:
        """`(batch, length)` ids give `(batch, length, dim)`. `document_starts` is True at a document's first token.

        Token -1 gives zeros and ends a document. Any other negative one raises IndexError.
        """
        self._require(self._check, tokens, document_starts)
        rows, picks = hash_ngrams(tokens, document_starts, self._multipliers, self.num_rows, self.signs)
        found = self._lookup(rows, self.hash)
        # The sum is taken in float32 and rounded once. Naming the dtype keeps autocast from widening the result.
        return (found * self._pool[picks]).sum(2, dtype=found.dtype)

    def prefetch(self, tokens: torch.Tensor, document_starts: torch.Tensor | None = None) -> None:
        """As `ShardedEmbedding.prefetch`, with the arguments of the coming call."""
        self._require(self._check, tokens, document_starts)
        super().prefetch(hash_ngrams(tokens, document_starts, self._multipliers, self.num_rows, self.signs)[0])

    def _check(self, tokens: torch.Tensor, document_starts: torch.Tensor | None) -> None:
        common_backend("NGramEmbedding", self.weight, tokens, optional=(document_starts,))
        require_indices("NGramEmbedding", tokens=tokens)
        require_axes("NGramEmbedding", "batch, length", tokens=tokens)
        if document_starts is not None and document_starts.dtype != torch.bool:
            raise TypeError(f"NGramEmbedding: document_starts must be bool, got {document_starts.dtype}")
        require_shape("NGramEmbedding", tokens.shape, document_starts=document_starts)

    def _build_hash(self) -> None:
        # Not buffers: `to_empty` would wipe those, and loaders of checkpoints would not restore them.
        self._multipliers = self.hash.multipliers(self.weight.device)
        self._pool = self.hash.sign_pool(self.weight.shape[1], self.weight.device)

    def _parameters_changed(self) -> None:
        super()._parameters_changed()
        if self._pool.device != self.weight.device:
            self._build_hash()
        self._buffers[self.hash.key] = self.hash.record(self.weight.device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A copy, because loaders write into the state_dict that they are given.
        destination[prefix + self.hash.key] = self.hash.record(self.weight.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if prefix + "weight" in state_dict and (mismatch := self.hash_mismatch(state_dict, prefix)):
            raise ValueError(f"NGramEmbedding: {mismatch}")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def hash_mismatch(self, state_dict: dict[str, Any], prefix: str = "") -> str | None:
        """Why the hash that `state_dict` records for this module is not its own, or None if it is."""
        records = [value for key, value in state_dict.items() if key.startswith(prefix + KEY_PREFIX)]
        cause = self.hash.mismatch(records[0]) if records else "it was saved with no hash settings"
        return cause and f"{prefix}weight cannot be loaded, as {cause}"

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, orders={self.orders}, signs={self.signs}, seed={self.seed}"


def _checked_settings(orders: Iterable[int], signs: int, seed: int) -> HashSettings:
    if not isinstance(orders, Iterable):
        raise TypeError(f"NGramEmbedding: orders must be a sequence of integers, got {type(orders).__name__}")
    listed = list(orders)
    for order in listed:
        require_count("NGramEmbedding", "each of orders", order, least=1)
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"NGramEmbedding: orders must be distinct and not empty, got {tuple(listed)}")
    require_count("NGramEmbedding", "signs", signs, least=1)
    require_count("NGramEmbedding", "seed", seed, least=0)
    if seed >= 2**63:
        raise ValueError(f"NGramEmbedding: seed must be less than 2^63, got {seed}")
    return HashSettings(int(seed), int(signs), tuple(sorted(map(int, listed))))
