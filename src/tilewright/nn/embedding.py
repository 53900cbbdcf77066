"""An embedding table whose gradient lists only the rows that were looked up."""

import torch

from tilewright.ops._common.operands import common_backend, require_count, require_floats, require_indices
from tilewright.ops.sparse_optimizer.lookup import lookup


class SparseEmbedding(torch.nn.Module):
    """`weight[ids]`, with a sparse `weight.grad` for the optimizers of `tw.optim`.

    Id -1 gives zeros, and `padding_idx` gives its row, which starts as zeros. Neither gets a gradient.
    """

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        padding_idx: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        require_count("SparseEmbedding", "rows", rows, least=0)
        require_count("SparseEmbedding", "dim", dim, least=1)
        self.padding_idx = padding_row("SparseEmbedding", padding_idx, rows)
        weight = torch.empty(rows, dim, dtype=dtype, device=device)
        require_floats("SparseEmbedding", dtype=weight)
        self.weight = torch.nn.Parameter(weight)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Standard normal, drawn in place in the table's own dtype."""
        with torch.no_grad():
            self.weight.normal_()
            if self.padding_idx is not None:
                self.weight[self.padding_idx].zero_()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        common_backend("SparseEmbedding", self.weight, ids)
        require_indices("SparseEmbedding", ids=ids)
        return lookup(self.weight, ids, self.padding_idx)

    def extra_repr(self) -> str:
        rows, dim = self.weight.shape
        return f"{rows}, {dim}" + ("" if self.padding_idx is None else f", padding_idx={self.padding_idx}")


def padding_row(module: str, padding_idx: int | None, rows: int) -> int | None:
    """The row that `padding_idx` names. As in `torch.nn.Embedding`, a negative one counts from the end."""
    if padding_idx is None:
        return None
    require_count(module, "padding_idx", padding_idx, least=-rows)
    if padding_idx >= rows:
        raise ValueError(f"{module}: padding_idx must be one of the {rows} rows, got {padding_idx}")
    return int(padding_idx) % rows
