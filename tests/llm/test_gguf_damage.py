"""A damaged GGUF is refused by name, and takes little time and memory whatever it claims."""

import re
import struct
import time
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf_files import convert
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.llm.loading.gguf import header
from tilewright.llm.loading.gguf.header import read_header

UP, TOKENS = "blk.1.ffn_up.weight", "tokenizer.ggml.tokens"


@pytest.fixture(scope="module")
def sound(tiny_llama, tmp_path_factory):
    return convert(tiny_llama, tmp_path_factory.mktemp("gguf") / "sound.gguf")


def refusal(path):
    """The cause. The bound is on CPU time, and on the best of three, since a busy core nearby can double even that."""
    for _ in range(3):
        start = time.thread_time()
        with pytest.raises(tw.FileFormatError) as caught:
            tw.load(path, device="cpu")
        if (seconds := time.thread_time() - start) < 1:
            break
    assert seconds < 1
    assert caught.value.path == path and "\n" not in str(caught.value)
    return caught.value.cause


def written(sound, data):
    path = sound.with_name("damaged.gguf")
    path.write_bytes(data)
    return path


def patched(data, at, layout, value):
    return data[:at] + struct.pack(layout, value) + data[at + struct.calcsize(layout) :]


@pytest.mark.parametrize(
    ("after", "skip", "layout", "value", "cause"),
    [
        ("", 0, "4s", b"<!DO", "not a GGUF file"),
        ("", 0, "4s", b"tjgg", "a GGML file"),
        ("", 4, "<I", 1, "unknown GGUF version 1"),
        ("", 4, "<I", 4, "unknown GGUF version 4"),
        ("", 4, ">I", 3, "big-endian"),
        ("", 8, "<Q", 2**40, "claims 1,099,511,627,776 tensors"),
        ("", 8, "<Q", 22, "tensor 22 of a count of 22"),
        ("", 8, "<Q", 20, "a count, shape or type is false"),
        ("", 16, "<Q", 2**63, "claims 9,223,372,036,854,775,808 keys"),
        ("", 24, "<Q", 2**40, "the name of key 1"),
        ("general.architecture", 0, "<I", 13, "'general.architecture' has the unknown value type 13"),
        ("general.architecture", 4, "<Q", 2**64 - 1, "'general.architecture' runs to byte"),
        ("general.architecture", 12, "5s", b"mamba", "unknown architecture 'mamba'"),
        ("general.architecture", 12, "1s", b"\xff", "not valid UTF-8"),
        (TOKENS, 4, "<I", 9, "unknown value type 9"),
        (TOKENS, 8, "<Q", 2**40, f"'{TOKENS}' claims 1,099,511,627,776 items"),
        (TOKENS, 16, "<Q", 2**40, f"a length or count is false: '{TOKENS}' runs to byte"),
        ("llama.block_count", 4, "<I", 2**31 - 1, "llama.block_count is 2147483647"),
        ("llama.block_count", 4, "<I", 1, "nothing uses the tensor blk.1.attn_k.weight"),
        ("llama.attention.head_count", 4, "<I", 0, "llama.attention.head_count must be a positive integer"),
        ("llama.feed_forward_length", 4, "<I", 47, "blk.0.ffn_gate.weight has shape (48, 64), but the keys imply"),
        (UP, 0, "<I", 2**31, f"{UP} has a false count of dimensions"),
        (UP, 4, "<Q", 2**62, f"a shape is false: {UP}"),
        (UP, 4, "<Q", 0, f"{UP} has the shape (48, 0)"),
        (UP, 20, "<I", 99, f"{UP} has the unknown type 99"),
        (UP, 20, "<I", 26, f"{UP} has the type I32, which cannot be decoded"),
        (UP, 20, "<I", 12, "does not make rows of whole Q4_K blocks"),
        (UP, 20, "<I", 1, f"and {UP} ends at"),
        (UP, 24, "<Q", 2**50, "an offset, shape or type is false"),
    ],
)
def test_a_false_field(after, skip, layout, value, cause, sound):
    data = sound.read_bytes()
    at = data.index(after.encode()) + len(after) + skip
    assert cause in refusal(written(sound, patched(data, at, layout, value)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"edit": lambda tensors: tensors.pop(UP)}, f"the tensor {UP} is missing"),
        ({"edit": lambda tensors: tensors.update({"rope_freqs.weight": np.ones(3, "f4")})}, "must hold 8 factors"),
        ({"edit": lambda tensors: tensors.update({"rope_freqs.weight": np.zeros(8, "f4")})}, "positive numbers"),
        ({"keys": {"llama.expert_count": 4, "llama.expert_used_count": 2}}, "blk.0.ffn_gate_inp.weight is missing"),
        ({"keys": {"llama.embedding_length": None}}, "llama.embedding_length must be a positive integer, and is miss"),
        ({"keys": {"llama.rope.scaling.type": "longrope"}}, "unknown rotary type 'longrope'"),
        ({"keys": {"llama.rope.scaling.attn_factor": 1.2}}, "'llama.rope.scaling.attn_factor' is 1.2"),
        ({"keys": {"llama.rope.dimension_count": 8}}, "8 of a head's 16 channels are rotated"),
        ({"keys": {"llama.attention.key_length": 2**31 - 2}}, "2,147,483,646 channels, past the limit of 512"),
        ({"keys": {"llama.attention.causal": False}}, "an embedding model"),
        ({"keys": {"general.type": "adapter"}}, "a LoRA adapter"),
    ],
)
def test_a_sound_file_of_a_model_that_cannot_run(options, cause, tiny_llama, tmp_path):
    assert cause in refusal(convert(tiny_llama, tmp_path / "m.gguf", **options))


@pytest.mark.parametrize(
    ("count", "first_length", "cause"),
    [
        (2**28, 0, "past the limit"),
        (header.MAX_ITEMS, 2**31, "takes the header past 64.0 MB"),
        (header.MAX_ITEMS, header.MAX_HEADER_BYTES - 8 * header.MAX_ITEMS - 1000, "is empty or repeated"),
    ],
)
def test_a_file_large_enough_to_bear_out_a_false_count(count, first_length, cause, tmp_path):
    """Sparse, and its zeros read as empty strings. The last case is at both limits at once."""
    path = tmp_path / "m.gguf"
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQQ1sIIQQ", 3, 0, 2, 1, b"k", 9, 8, count, first_length))
        file.truncate(4 << 30)
    assert cause in refusal(path)


def test_the_largest_header_takes_little_memory(tmp_path):
    path, length = tmp_path / "m.gguf", header.MAX_HEADER_BYTES - 1000
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQQ20sIQ", 3, 0, 1, 20, b"general.architecture", 8, length))
        file.truncate(file.tell() + length)
    tracemalloc.start()
    try:
        assert "past the limit" in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 90e6
    finally:
        tracemalloc.stop()


@settings(max_examples=100)
@given(st.data())
def test_a_file_cut_anywhere(sound, data):
    whole = sound.read_bytes()
    length = data.draw(st.integers(1, 8000) | st.integers(1, len(whole) - 1))
    assert "cut short" in refusal(written(sound, whole[:length]))


@settings(max_examples=250)
@given(st.data())
def test_any_damage_to_the_header_loads_or_is_refused(sound, data):
    damaged = sound.read_bytes()
    end = min(each.start for each in read_header(sound).tensors)
    # Half of the damage falls just after a name, on its types, counts, shapes and offsets.
    fields = [found.end() for found in re.finditer(rb"[a-z]{3,}\.[\w.]+", damaged[:end])]
    places = st.integers(0, end) | st.builds(int.__add__, st.sampled_from(fields), st.sampled_from(range(0, 28, 4)))
    values = st.sampled_from([0, 1, 2, 3, 8, 9, 2**31 - 1, 2**32 - 1, 2**40, 2**64 - 1]) | st.integers(0, 2**64 - 1)
    for at, value, size in data.draw(
        st.lists(st.tuples(places, values, st.sampled_from([1, 4, 8])), min_size=1, max_size=3)
    ):
        damaged = patched(damaged, at, f"{size}s", value.to_bytes(8, "little"))
    start = time.thread_time()
    try:
        model = tw.load(written(sound, damaged), device="cpu")
    except tw.FileFormatError as error:
        assert "\n" not in str(error) and time.thread_time() - start < 1
    else:
        assert model.logits([5]).shape == (1, 300)


_SCALARS = {
    **{f"UINT{bits}": st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"FLOAT{bits}": st.floats(width=bits, allow_nan=False) for bits in (32, 64)},
    "BOOL": st.booleans(),
    "STRING": st.text(),
}


@settings(max_examples=20)
@given(st.data())
def test_every_value_that_the_gguf_package_writes_is_read_back(sound, data):
    path, expected = sound.with_name("values.gguf"), {"general.architecture": "llama"}
    writer = gguf.GGUFWriter(path, "llama")
    for name in data.draw(st.lists(st.sampled_from(sorted(_SCALARS)), unique=True)):
        kind, value = gguf.GGUFValueType[name], data.draw(_SCALARS[name] | st.lists(_SCALARS[name], min_size=1))
        writer.add_key_value(name, value, *((gguf.GGUFValueType.ARRAY, kind) if isinstance(value, list) else (kind,)))
        expected[name] = value
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert dict(read_header(path).metadata) == expected
