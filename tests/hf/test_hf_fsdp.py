"""A patched model under accelerate's FSDP2, which gives the last norm and the head a unit of their own."""

import os
import subprocess
import sys

import hf_ranks
import torch
from hf_models import assert_close


def test_the_loss_stays_fused_and_the_gradients_match(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, hf_ranks.__file__, tmp_path], env=environment, check=True, timeout=300)
    for rank in range(2):
        results = torch.load(tmp_path / f"{rank}.pt")
        exact = results.pop("float32")
        assert list(results) == list(hf_ranks.JOBS)
        for name, (patched, stock) in results.items():
            assert (patched.pop("has logits"), stock.pop("has logits")) == (False, True), name
            if name != "bfloat16":
                assert_close(patched, stock)
        ours, theirs = (
            sum((x - exact[at]).norm() / exact[at].norm() for at, x in each.items()) for each in results["bfloat16"]
        )
        assert 0 < ours < 1.5 * theirs
