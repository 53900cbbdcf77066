from pathlib import Path

import pytest

import tilewright as tw
from tilewright.runtime.triton.ptxas import override_for

PTX = ".version {}\n.target sm_90a\n\tmov.b32 \t%r7, global_smem;\n\t{}.mma_async.sync.aligned;\n"


def test_only_wgmma_kernels_under_an_older_assembler_are_patched(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    patched = Path(override_for(PTX.format("9.0", "wgmma"))["ir_override"]).read_text()
    assert "%r7, 1024;" in patched and "trap" in patched and patched.startswith(".version 8.7")
    assert override_for(PTX.format("9.1", "wgmma")) == {} == override_for(PTX.format("8.7", "other"))


@pytest.mark.parametrize(
    "edit",
    [
        ("global_smem", "smem"),
        ("b32 \t%r7", "b64 %rd7"),
        ("sm_90a", "sm_90a\nmov.b64 %rd1, global_smem;"),
        (".version", ""),
    ],
)
def test_ptx_that_the_workaround_does_not_match_is_refused(edit):
    with pytest.raises(tw.UnsupportedError, match="workaround does not match"):
        override_for(PTX.format("9.0", "wgmma").replace(*edit))
