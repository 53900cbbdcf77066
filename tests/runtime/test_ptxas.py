from pathlib import Path

from tilewright.runtime.triton.ptxas import override_for

PTX = ".version {}\n.target sm_90a\n\tmov.b32 \t%r7, global_smem;\n\t{}.mma_async.sync.aligned;\n"


def test_only_hoppers_products_under_an_older_assembler_are_mended(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    mended = Path(override_for(PTX.format("9.0", "wgmma"))["ir_override"]).read_text()
    assert "%r7, 1024;" in mended and "trap" in mended and mended.startswith(".version 8.7")
    assert override_for(PTX.format("9.1", "wgmma")) == {} == override_for(PTX.format("8.7", "other"))
