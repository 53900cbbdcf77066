"""An embedding of the last few tokens, through a hash."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from tilewright.nn.ngram_hash import KEY_PREFIX, HashSettings, hash_ngrams
from tilewright.nn.table import Table
from tilewright.ops._common.operands import common_backend, require_axes, require_count, require_indices, require_shape


class NGramEmbedding(Table):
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
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        settings = _checked_settings(orders, signs, seed)
        super().__init__(rows, dim, group, dtype, device)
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

    def _follow_weight(self) -> None:
        super()._follow_weight()
        if self._pool.device != self.weight.device:
            self._build_hash()
        self._buffers[self.hash.key] = self.hash.record(self.weight.device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A copy, because loaders write into the state_dict that they are given.
        destination[prefix + self.hash.key] = self.hash.record(self.weight.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if prefix + "weight" in state_dict and (objection := self.objection_to(state_dict, prefix)):
            raise ValueError(f"NGramEmbedding: {objection}")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def objection_to(self, state_dict: dict[str, Any], prefix: str = "") -> str | None:
        """Why the hash that `state_dict` records for this module is not its own, or None if it is."""
        records = [value for key, value in state_dict.items() if key.startswith(prefix + KEY_PREFIX)]
        cause = self.hash.objection(records[0]) if records else "it was saved with no hash settings"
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
