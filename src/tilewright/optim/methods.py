"""The three optimizers: their arguments and their state. docs/optimizers.md has the formulas."""

import torch

from tilewright.optim.base import TableOptimizer, Tables


class SparseAdamW(TableOptimizer):
    """`torch.optim.SparseAdam`, with decoupled weight decay on the touched rows. Two moments for each element."""

    method = "SparseAdamW"

    def __init__(
        self,
        tables: Tables,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(tables, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "seed": seed})

    def _new_state(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        return {name: weight.new_zeros(weight.shape, dtype=torch.float32) for name in ("exp_avg", "exp_avg_sq")}


class RowwiseAdam(TableOptimizer):
    """Adam with one second moment for each row, and no first moment.

    When a row is touched, its moment and its weights take the decay of every step that they missed.
    """

    method = "RowwiseAdam"

    def __init__(
        self,
        tables: Tables,
        lr: float | torch.Tensor = 1e-3,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(tables, {"lr": lr, "beta2": beta2, "eps": eps, "weight_decay": weight_decay, "seed": seed})

    def _new_state(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            "exp_avg_sq": weight.new_zeros(weight.shape[:1], dtype=torch.float32),
            "last_step": weight.new_zeros(weight.shape[:1], dtype=torch.int32),
            "last_log_decay": weight.new_zeros(weight.shape[:1], dtype=torch.float32),
            # A sum of many small terms, so a second number keeps what the first rounds away.
            "log_decay": weight.new_zeros((), dtype=torch.float32),
            "log_decay_rest": weight.new_zeros((), dtype=torch.float32),
        }


class RowwiseAdagrad(TableOptimizer):
    """Adagrad with one sum for each row, of the mean square of its gradient."""

    method = "RowwiseAdagrad"

    def __init__(self, tables: Tables, lr: float | torch.Tensor = 1e-2, eps: float = 1e-10, *, seed: int = 0) -> None:
        super().__init__(tables, {"lr": lr, "eps": eps, "seed": seed})

    def _new_state(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"sum": weight.new_zeros(weight.shape[:1], dtype=torch.float32)}
