"""`python hf_ranks.py FOLDER` forks two gloo ranks, which step patched and stock models under accelerate's FSDP2."""

import datetime
import importlib
import multiprocessing
import os
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils.fsdp_utils import fsdp2_prepare_model
from hf_models import step, tiny, tokens, twins
from torch.distributed.device_mesh import init_device_mesh

# The family, its precision, and whether it runs Triton's interpreter.
JOBS = {
    "tied": ("llama", "no", False),
    "on the kernels": ("qwen3", "no", True),
    "with a router's loss": ("qwen3_5_moe_text", "no", False),
    "with a vision tower": ("mistral3", "no", False),
    "bfloat16": ("qwen3", "bf16", False),
}


def sharded(model, precision):
    """An `Accelerator` takes FSDP only on GPUs, so this stands in for one."""
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    if precision != "no":
        plugin.set_mixed_precision(precision)
    accelerator = SimpleNamespace(
        state=SimpleNamespace(fsdp_plugin=plugin),
        torch_device_mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("dp_shard",)),
        parallelism_config=SimpleNamespace(fsdp_dim_names=["dp_shard"]),
        mixed_precision=precision,
        device=torch.device("cpu"),
        is_main_process=False,
    )
    return fsdp2_prepare_model(accelerator, model)


def two_steps(model, rank):
    """The second one starts from the state that the first leaves FSDP in."""
    outputs = []
    model.register_forward_hook(lambda *call: outputs.append(call[2]))
    step(model, input_ids=tokens(length=3), use_cache=False)
    results = step(model, input_ids=tokens()[rank, None], use_cache=False, num_items_in_batch=9)
    whole = {name: x.full_tensor() if name != "loss" else x for name, x in results.items() if x is not None}
    return whole | {"has logits": outputs[-1].logits is not None}


def run_rank(folder, rank):
    store = dist.FileStore(str(folder / "store"), 2)
    PartialState(cpu=True)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=90))
    warnings.filterwarnings("error", "tilewright hands")
    results = {}
    for name, (family, precision, is_interpreted) in JOBS.items():
        os.environ["TRITON_INTERPRET"] = str(int(is_interpreted))
        results[name] = [two_steps(sharded(model, precision), rank) for model in twins(family)]
    results["float32"] = two_steps(sharded(tiny("qwen3"), "no"), rank)
    torch.save(results, folder / f"{rank}.pt")


if __name__ == "__main__":
    torch.set_num_threads(1)
    # Triton reads TRITON_INTERPRET as it is imported.
    importlib.import_module("interpreter").speed_up()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(Path(sys.argv[1]), rank)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
