"""What the table optimizers share: their groups, the step, and saving and loading."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch

from tilewright.ops._common.operands import require_count, require_number
from tilewright.ops.sparse_optimizer import contract, table_update
from tilewright.optim import stored

Tables = torch.nn.Module | Iterable[torch.nn.Module] | Iterable[dict[str, Any]]


class _Placement(NamedTuple):
    """Where a weight's rows lie in the whole table, of which it may be one rank's shard."""

    first_row: int
    num_rows: int
    shard: Any  # the module, if it must be told of its optimizers


class TableOptimizer(torch.optim.Optimizer, ABC):
    """`tables` lists modules whose `.weight` gets a sparse gradient, or groups: `{"params": modules, "lr": ...}`.

    The state is allocated at once. A state tensor has one entry for each row on axis 0, or has no axes and is the same
    on every shard. A shard's module has `.first_row` and `.num_rows`, and `.register_optimizer` to hook `state_dict`.
    """

    method: ClassVar[contract.Method]

    def __init__(self, tables: Tables, defaults: dict[str, Any]) -> None:
        self._placements: list[_Placement] = []
        listed: Any = _as_list(tables)
        if not listed:
            raise ValueError(f"{self.method}: tables is empty")
        super().__init__(listed if isinstance(listed[0], dict) else [{"params": listed}], defaults)

    @abstractmethod
    def _new_state(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """Everything but the step count."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        tables = _as_list(param_group["params"])
        weights = [self._weight_of(table) for table in tables]
        if len(set(weights)) < len(weights):
            raise ValueError(f"{self.method}: a table is listed twice")
        self._check_settings(self.defaults | param_group)
        super().add_param_group(param_group | {"params": weights})
        for table, weight in zip(tables, weights, strict=True):
            first_row, num_rows = getattr(table, "first_row", 0), getattr(table, "num_rows", len(weight))
            shard = table if hasattr(table, "register_optimizer") else None
            self._placements.append(_Placement(int(first_row), int(num_rows), shard))
            # Not at the first step, which may be captured: its graph would clear the state on every replay.
            self.state[weight] = {"step": weight.new_zeros((), dtype=torch.int64), **self._new_state(weight)}
        self._register()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the rows that each table's gradient lists. A table with no gradient is left out."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update_tables()
        return loss

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        stored.label(saved, self.method, self._shapes())
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies into the tensors in use, so it needs no second state, and a captured graph stays valid."""
        saved = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = hook(self, saved) or saved
        states = [self._state_of(weight) for _, weight in self._tables()]
        loaded = stored.checked_states(saved, self.method, self.param_groups, self._shapes(), states)
        for group in saved["param_groups"]:
            # A schedule may have left the rate a hair below zero.
            self._check_settings(group | {"lr": abs(group["lr"])})
        with torch.no_grad():
            for state, source in zip(states, loaded, strict=True):
                for name, tensor in state.items():
                    tensor.copy_(source[name])
            for group, source in zip(self.param_groups, saved["param_groups"], strict=True):
                stored.load_settings(group, source)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_placements": self._placements}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def _register(self) -> None:
        for placement in self._placements:
            if placement.shard is not None:
                placement.shard.register_optimizer(self)

    @torch.compiler.disable
    @torch.no_grad()
    def _update_tables(self) -> None:
        # Everything is checked first, so that a refusal leaves every table as it was.
        work = [
            (weight, self._sparse_gradient(index, weight), self._settings(index, group, weight))
            for index, (group, weight) in enumerate(self._tables())
            if weight.grad is not None
        ]
        for weight, gradient, settings in work:
            table_update(weight, self._state_of(weight), gradient._indices()[0], gradient._values(), settings)

    def _tables(self) -> Iterator[tuple[dict[str, Any], torch.Tensor]]:
        return ((group, weight) for group in self.param_groups for weight in group["params"])

    def _shapes(self) -> list[list[int]]:
        pairs = zip(self._placements, self._tables(), strict=True)
        return [[placement.num_rows, weight.shape[1]] for placement, (_, weight) in pairs]

    def _state_of(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """The state follows a table that has moved. Kernels trust its shapes, so a resized table is refused."""
        state = self.state[weight]
        for name, tensor in state.items():
            if tensor.shape != weight.shape[: tensor.ndim]:
                raise ValueError(
                    f"{self.method}: a table has shape {tuple(weight.shape)}, but its {name} has {tuple(tensor.shape)}"
                )
            if tensor.device != weight.device:
                state[name] = tensor.to(weight.device)
        return state

    def _sparse_gradient(self, index: int, weight: torch.Tensor) -> torch.Tensor:
        gradient = weight.grad
        if gradient is None or not gradient.is_sparse or gradient.sparse_dim() != 1:
            raise TypeError(
                f"{self.method}: the gradient of table {index} is not a sparse tensor of whole rows; "
                "a weight that is also used densely needs a dense optimizer"
            )
        return gradient

    def _settings(self, index: int, group: dict[str, Any], weight: torch.Tensor) -> contract.Update:
        lr = group["lr"]
        if not isinstance(lr, torch.Tensor) or (lr.is_cpu and not weight.is_cpu):
            lr = float(lr)
        elif lr.device != weight.device:
            raise ValueError(f"{self.method}: lr is on {lr.device}, but table {index} is on {weight.device}")
        own = {key: group[key] for key in ("betas", "beta2", "weight_decay") if key in self.defaults}
        beta1, beta2 = own.get("betas", (0.0, own.get("beta2", 0.0)))
        return contract.Update(
            self.method, lr, float(group["eps"]), float(beta1), float(beta2), float(own.get("weight_decay", 0.0)),
            contract.noise_key(int(group["seed"]), index), self._placements[index].first_row,
        )  # fmt: skip

    def _weight_of(self, table: object) -> torch.Tensor:
        weight = getattr(table, "weight", None)
        if not isinstance(weight, torch.Tensor) or weight.ndim != 2 or not weight.is_floating_point():
            raise TypeError(
                f"{self.method}: tables must list modules such as tw.nn.SparseEmbedding, got {type(table).__name__}"
            )
        return weight

    def _check_settings(self, group: dict[str, Any]) -> None:
        if foreign := sorted({"betas", "beta2", "weight_decay"} & group.keys() - self.defaults.keys()):
            raise ValueError(f"{self.method} has no setting {foreign[0]!r}")
        lr = group["lr"]
        if not isinstance(lr, torch.Tensor):
            require_number(self.method, "lr", lr, least=0)
        elif lr.numel() != 1 or not lr.is_floating_point():
            raise ValueError(f"{self.method}: a tensor lr must hold one float, got {lr.dtype} {tuple(lr.shape)}")
        require_number(self.method, "eps", group["eps"], least=0)
        require_number(self.method, "weight_decay", group.get("weight_decay", 0.0), least=0)
        require_count(self.method, "seed", group["seed"], least=0)
        if group["seed"] >= 2**64:
            raise ValueError(f"{self.method}: seed must fit in 64 bits, got {group['seed']}")
        betas = group.get("betas", (0.0, group.get("beta2", 0.0)))
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ValueError(f"{self.method}: betas must be two numbers, got {betas!r}")
        for name, beta in zip(("beta1", "beta2"), betas, strict=True):
            require_number(self.method, name, beta, least=0)
            if beta >= 1:
                raise ValueError(f"{self.method}: {name} must be less than 1, got {beta}")


def _as_list(tables: Any) -> list[Any]:
    return list(tables) if isinstance(tables, Iterable) and not isinstance(tables, torch.Tensor) else [tables]
