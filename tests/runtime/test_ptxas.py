from pathlib import Path

import pytest

import tilewright as tw
from tilewright.runtime.triton.ptxas import (
    EVICT_FIRST,
    INVARIANT,
    always_constant_descriptors,
    constant_descriptors,
    drop_operand_copies,
    edit_ptx,
    hint_evict_first,
    override_for,
)

PTX = ".version {}\n.target sm_90a\n\tmov.b32 \t%r7, global_smem;\n\t{}.mma_async.sync.aligned;\n"


def test_only_wgmma_kernels_under_an_older_assembler_are_patched(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = edit_ptx(constant_descriptors)(PTX)
    patched = Path(override_for(kernel, PTX.format("9.0", "wgmma"))["ir_override"]).read_text()
    assert "%r7, 1024;" in patched and "trap" in patched and patched.startswith(".version 8.7")
    assert override_for(kernel, PTX.format("9.1", "wgmma")) == {} == override_for(kernel, PTX.format("8.7", "other"))


def test_an_edit_may_be_for_one_precision(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, old = edit_ptx(drop_operand_copies, bf16x6=constant_descriptors)(PTX), PTX.format("8.7", "wgmma")
    assert Path(override_for(kernel, old, "bf16x6")["ir_override"]).read_text() == constant_descriptors(old) != old
    assert override_for(kernel, old, "ieee") == {}


def test_descriptors_can_be_constant_under_any_assembler():
    old, new = PTX.format("9.0", "wgmma"), PTX.format("9.4", "wgmma")
    assert always_constant_descriptors(old) == constant_descriptors(old)
    assert always_constant_descriptors(new) == constant_descriptors(old).replace(".version 8.7", ".version 9.4")


@pytest.mark.parametrize("line_info", ["", "\t.loc\t3 60 12 // numerics.py:60:12\n"])
def test_only_the_copies_of_invariant_operands_are_dropped(line_info):
    copy = "\t// begin inline asm\n" + line_info + "\tmov.b32 {}, {};\n\n\t// end inline asm\n"
    body = f"\tcvt.rn.f16x2.f32 %r1, %r8, %r9; {INVARIANT}\n" + copy.format("%r2", "%r1") + copy.format("%r21", "%r9")
    body += "\twgmma {%r2,%r21};\n"
    edited = drop_operand_copies(".version 9.4\n" + body)
    assert "wgmma {%r1,%r21};" in edited and edited.count("mov.b32") == 1
    assert drop_operand_copies(".version 8.8\n" + body) == ".version 8.8\n" + body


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
        constant_descriptors(PTX.format("9.0", "wgmma").replace(*edit))


def test_only_a_marked_kernels_tma_loads_are_evicted_first():
    load = "@%p7 cp.async.bulk.tensor.1d.shared::cta.global.mbarrier::complete_tx::bytes [%r5], [%rd3, {%r6}], [%r8];"
    assert hint_evict_first(load) == load
    edited = hint_evict_first(f"{EVICT_FIRST}\n{load}\n{load}")
    assert edited.count("complete_tx::bytes.L2::cache_hint [%r5], [%rd3, {%r6}], [%r8], policy; }") == 2
    assert edited.count("policy; @%p7 cp.async") == 2
