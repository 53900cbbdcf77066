"""What `tilewright bench` times of the mixture-of-experts ops."""

from tilewright.ops._common.case import Data, Workload, normal
from tilewright.ops.moe.testing import baselines
from tilewright.ops.moe.testing.case_inputs import layer_arguments, permutation
from tilewright.spec import Shape


def _chosen(tokens: int, top_k: int, num_experts: int) -> Data:
    """Distinct experts for each token, uniformly."""
    return Data((tokens, top_k), "int32", lambda rng: rng.random((tokens, num_experts)).argsort()[:, :top_k])


def _combine_workload(tokens: int, top_k: int, width: int) -> Workload:
    routes = tokens * top_k
    return Workload(
        "moe_combine",
        f"MoE combine, {tokens} tokens, top {top_k}, width {width}",
        {
            "rows": normal((routes, width), "bfloat16"),
            "slots": permutation((tokens, top_k)),
            "weights": normal((tokens, top_k)),
        },
        moved_bytes=(routes + tokens) * width * 2 + routes * 8,
        peers={"eager": baselines.eager_combine, "compiled": baselines.compiled_combine},
    )


def _layer_workload(tokens: int, top_k: int, sizes: Shape, *, backward: bool = False) -> Workload:
    num_experts, hidden, inner = sizes
    routed_weights = tokens * top_k * 3 * hidden * inner
    name = f"MoE layer, {num_experts} experts, {hidden} → {inner}, top {top_k}, {tokens} token{'s' * (tokens > 1)}"
    return Workload(
        "moe",
        name + ", with backward" * backward,
        layer_arguments(_chosen(tokens, top_k, num_experts), sizes, "bfloat16"),
        moved_bytes=2 * routed_weights if tokens == 1 else 0,
        flops=0 if tokens == 1 else routed_weights * (6 if backward else 2),
        peers={
            "_grouped_mm": baselines.grouped_mm,
            "compiled": baselines.compiled_grouped_mm,
            "Liger": baselines.liger,
        },
        backward=backward,
    )


WORKLOADS = [
    _combine_workload(8192, 8, 2048),
    _layer_workload(8192, 8, (128, 2048, 768)),
    _layer_workload(8192, 8, (128, 2048, 768), backward=True),
    _layer_workload(1, 8, (128, 2048, 768)),
    _layer_workload(1, 8, (32, 1024, 512)),
]
