"""The sparse optimizers: their settings, state, step and state_dict. docs/optimizers.md has the formulas."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

import torch

from tilewright.ops._common.operands import require_count, require_number
from tilewright.ops.sparse_optimizer import contract, host_memory, staging, table_update
from tilewright.optim.hooks import hooked_on_demand

VERSION = 1
# They live in each group, because tools that rewrite a state dict keep only "state" and "param_groups".
_LABELS = ("optimizer", "format_version", "shapes")
_SETTINGS = ("lr", "betas", "beta2", "eps", "weight_decay", "seed")
# Settings of torch's optimizers that change the update, and that none of these applies.
_TORCH_ONLY = ("maximize", "amsgrad", "momentum", "lr_decay", "initial_accumulator_value")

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
        self._rates: dict[tuple[int, torch.device], tuple[float, torch.Tensor]] = {}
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
        if foreign := [key for key in _TORCH_ONLY if param_group.get(key)]:
            raise ValueError(f"{self.method} has no setting {foreign[0]!r}")
        self._check_settings(self.defaults | param_group)
        super().add_param_group(param_group | {"params": weights})
        for table, weight in zip(tables, weights, strict=True):
            first_row, num_rows = getattr(table, "first_row", 0), getattr(table, "num_rows", len(weight))
            shard = table if hasattr(table, "register_optimizer") else None
            self._placements.append(_Placement(int(first_row), int(num_rows), shard))
            # Not at the first step, which may be captured: its graph would clear the state on every replay.
            self.state[weight] = {"step": weight.new_zeros((), dtype=torch.int64), **self._new_state(weight)}
        self._register()

    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the rows that each table's gradient lists. A table with no gradient is left out."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update_tables()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        # torch's profiler scope would take longer than all the rest.
        for _, weight in self._tables():
            weight.grad = None

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        saved["state"] = {
            key: {name: x if hasattr(x, "device_mesh") else host_memory.on_host(x) for name, x in state.items()}
            for key, state in saved["state"].items()
        }
        # The shapes are those of the whole tables, so the labels are the same on every shard.
        shapes = iter(self._shapes())
        for group in saved["param_groups"]:
            group.update(optimizer=self.method, format_version=VERSION, shapes=[next(shapes) for _ in group["params"]])
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies into the tensors in use, so it needs no second state, and a captured graph stays valid."""
        saved = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = hook(self, saved) or saved
        states = [self._state_of(weight) for _, weight in self._tables()]
        loaded = _checked_states(saved, self.method, self.param_groups, self._shapes(), states)
        for group in saved["param_groups"]:
            # A schedule may have left the rate just below zero.
            self._check_settings(group | {"lr": abs(group["lr"])})
        with torch.no_grad():
            for state, source in zip(states, loaded, strict=True):
                for name, tensor in state.items():
                    host_memory.on_host(tensor).copy_(source[name])
            for group, source in zip(self.param_groups, saved["param_groups"], strict=True):
                _load_settings(group, source)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_placements": self._placements}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._rates = {}
        self._register()

    def _register(self) -> None:
        for placement in self._placements:
            if placement.shard is not None:
                placement.shard.register_optimizer(self)

    @torch.compiler.disable
    def _update_tables(self) -> None:
        # Everything is checked first, so that a refusal leaves every table as it was.
        work = [
            (weight, self._sparse_gradient(index, weight), self._settings(index, group, weight))
            for index, (group, weight) in enumerate(self._tables())
            if weight.grad is not None
        ]
        for weight, gradient, settings in work:
            ids, block = gradient._indices()[0], host_memory.block_of(weight)
            with nullcontext() if block is None else staging.updating(weight, block, ids):
                table_update(weight.detach(), self._state_of(weight), ids, gradient._values(), settings)

    def _tables(self) -> Iterator[tuple[dict[str, Any], torch.Tensor]]:
        return ((group, weight) for group in self.param_groups for weight in group["params"])

    def _shapes(self) -> list[list[int]]:
        pairs = zip(self._placements, self._tables(), strict=True)
        return [[placement.num_rows, weight.shape[1]] for placement, (_, weight) in pairs]

    def _state_of(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """The state follows a table that has moved. Kernels trust its shapes, so a resized table is refused."""
        state, shape, device = self.state[weight], weight.shape, weight.device
        for name, tensor in state.items():
            if tensor.shape != shape[: tensor.ndim]:
                raise ValueError(
                    f"{self.method}: a table has shape {tuple(weight.shape)}, but its {name} has {tuple(tensor.shape)}"
                )
            if tensor.device != device:
                like = weight.new_empty(0, dtype=tensor.dtype)
                stays = tensor.ndim and host_memory.block_of(weight)
                state[name] = host_memory.offloaded(tensor, like) if stays else tensor.to(weight.device)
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
            lr = self._rate(index, float(lr), weight)
        elif lr.device != weight.device:
            raise ValueError(f"{self.method}: lr is on {lr.device}, but table {index} is on {weight.device}")
        else:
            lr = lr.detach()
        own = {key: group[key] for key in ("betas", "beta2", "weight_decay") if key in self.defaults}
        beta1, beta2 = own.get("betas", (0.0, own.get("beta2", 0.0)))
        return contract.Update(
            self.method, lr, float(group["eps"]), float(beta1), float(beta2), float(own.get("weight_decay", 0.0)),
            contract.noise_key(int(group["seed"]), index), self._placements[index].first_row,
        )  # fmt: skip

    def _rate(self, index: int, lr: float, weight: torch.Tensor) -> float | torch.Tensor:
        """Kernels read it from the device, so it is kept there. A captured step must write its own."""
        if not weight.is_cuda or torch.cuda.is_current_stream_capturing():
            return lr
        held, rate = self._rates.get(key := (index, weight.device), (None, None))
        if rate is None:
            with torch.inference_mode(False):
                rate = weight.new_empty((), dtype=torch.float32)
        if lr != held:
            self._rates[key] = lr, rate.fill_(lr)
        return rate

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
        return {name: _zeros(weight, 2, torch.float32) for name in ("exp_avg", "exp_avg_sq")}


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
            "exp_avg_sq": _zeros(weight, 1, torch.float32),
            "last_step": _zeros(weight, 1, torch.int32),
            "last_log_decay": _zeros(weight, 1, torch.float32),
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
        return {"sum": _zeros(weight, 1, torch.float32)}


def _zeros(weight: torch.Tensor, axes: int, dtype: torch.dtype) -> torch.Tensor:
    """State for the first `axes` of a table. It lies in host memory if the table does."""
    shape, like = weight.shape[:axes], weight.new_empty(0, dtype=dtype)
    return host_memory.zeros(shape, like) if host_memory.block_of(weight) else like.new_zeros(shape)


def _checked_states(
    saved: dict[str, Any],
    method: str,
    groups: list[dict[str, Any]],
    shapes: list[list[int]],
    states: list[dict[str, torch.Tensor]],
) -> list[dict[str, torch.Tensor]]:
    """The saved state of each table. Raises ValueError unless all of it fits the other arguments."""

    def refusal(cause: str) -> ValueError:
        return ValueError(f"{method}.load_state_dict: {cause}")

    saved_groups = saved.get("param_groups")
    if "state" not in saved or not saved_groups or any(key not in each for each in saved_groups for key in _LABELS):
        raise refusal(f"this is not the state of a {method}: it lacks {', '.join(_LABELS)}")
    for group in saved_groups:
        if group["format_version"] > VERSION:
            raise refusal(f"the state has format version {group['format_version']}, and this release reads {VERSION}")
        if group["optimizer"] != method:
            raise refusal(f"the state was saved by {group['optimizer']}")
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        raise refusal(f"the state's groups have {saved_sizes} tables, but this optimizer's have {sizes}")
    rates: dict[torch.Tensor, float] = {}
    for group, saved_group in zip(groups, saved_groups, strict=True):
        if missing := [key for key in _SETTINGS if key in group and key not in saved_group]:
            raise refusal(f"the state lacks the setting {missing[0]}")
        if isinstance(lr := group["lr"], torch.Tensor):
            rate = float(saved_group["lr"])
            if rates.setdefault(lr, rate) != rate:
                raise refusal("the state's groups differ in lr, but these share one tensor; give each group its own")

    saved_shapes = [shape for group in saved_groups for shape in group["shapes"]]
    loaded = [saved["state"].get(key, {}) for group in saved_groups for key in group["params"]]
    for index, (shape, saved_shape, state, source) in enumerate(zip(shapes, saved_shapes, states, loaded, strict=True)):
        if list(saved_shape) != shape:
            raise refusal(f"table {index} has shape {tuple(shape)}, but was saved with shape {tuple(saved_shape)}")
        for name, tensor in state.items():
            if not isinstance(source.get(name), torch.Tensor):
                raise refusal(f"table {index} lacks {name}")
            if source[name].shape != tensor.shape:
                found = tuple(source[name].shape)
                raise refusal(f"{name} of table {index} must have shape {tuple(tensor.shape)}, got {found}")
    return loaded


def _load_settings(group: dict[str, Any], saved: dict[str, Any]) -> None:
    """A tensor, such as the learning rate that a captured graph reads, is filled and not replaced."""
    for key, value in saved.items():
        if key == "lr" and isinstance(group[key], torch.Tensor):
            group[key].fill_(float(value))
        elif key != "params" and key not in _LABELS:
            group[key] = copy.deepcopy(value)


def _as_list(tables: Any) -> list[Any]:
    return list(tables) if isinstance(tables, Iterable) and not isinstance(tables, torch.Tensor) else [tables]
