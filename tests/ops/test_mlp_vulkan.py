"""What the cases do not show of the Vulkan kernels."""

import ctypes
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.ops.activation.contract import ACTIVATIONS
from tilewright.ops.activation.reference import activate, slope
from tilewright.runtime.registry import get_device
from tilewright.runtime.rules import forced
from tilewright.runtime.vulkan import shader
from tilewright.runtime.vulkan.launch import launch

# SPIR-V's OpCooperativeMatrixLoadKHR, StoreKHR and MulAddKHR.
MATRIX_OPCODES = {4457, 4458, 4459}
ADAPTERS = {
    "NVIDIA": {"matrix": (16, 16, 16), "tile": 16, "lanes": 32, "shared_bytes": 48 << 10, "is_gpu": True},
    "oblong matrices": {"matrix": (8, 16, 16), "tile": 16, "lanes": 16, "shared_bytes": 32 << 10, "is_gpu": True},
}


def network(rows, sizes):
    """x, weights, biases and grad_out."""
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape)).astype(np.float16)

    weights = [normal(outputs, inputs, scale=inputs**-0.5) for inputs, outputs in pairwise(sizes)]
    return [normal(rows, sizes[0]), weights, [normal(size) for size in sizes[1:]], normal(rows, sizes[-1])]


def on(device, value):
    return [on(device, item) for item in value] if isinstance(value, list) else tw.asarray(value, device=device)


def assert_matches_the_reference(op, arguments, device, **options):
    def flat(result):
        return [result[0], *result[1], *result[2]] if isinstance(result, tuple) else [result]

    with np.errstate(all="ignore"):
        expected = flat(op(*arguments, **options))
    for actual, wanted in zip(flat(op(*on(device, arguments), **options)), expected, strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(actual.numpy(), wanted, atol=4e-3 * np.abs(wanted).max())


@pytest.fixture
def launched(vulkan, monkeypatch):
    """The variants that would have run."""
    variants = []
    monkeypatch.setattr(get_device(vulkan), "dispatch", lambda variant, *_: variants.append(variant))
    return variants


@pytest.fixture(scope="module")
def opcodes(tmp_path_factory):
    """Compiles with Slang's own library: slangpy would hand a variant to the driver, which may not take its tiles."""
    import slangpy

    slang = ctypes.CDLL(str(next(Path(slangpy.__file__).parent.glob("*slang-compiler*"))))
    slang.spCreateSession.restype = slang.spCreateCompileRequest.restype = ctypes.c_void_p
    slang.spGetCompileRequestCode.restype = ctypes.c_void_p
    slang.spGetDiagnosticOutput.restype = ctypes.c_char_p
    session = ctypes.c_void_p(slang.spCreateSession(None))

    def compiled(variant):
        source = tmp_path_factory.mktemp("slang") / variant.path.name
        source.write_text(shader.render(variant), "utf-8")
        request, size = ctypes.c_void_p(slang.spCreateCompileRequest(session)), ctypes.c_size_t()
        options = [bytes(source), b"-entry", b"main", b"-target", b"spirv"]
        slang.spProcessCommandLineArguments(request, (ctypes.c_char_p * len(options))(*options), len(options))
        assert slang.spCompile(request) == 0, slang.spGetDiagnosticOutput(request).decode()
        code = slang.spGetCompileRequestCode(request, ctypes.byref(size))
        words, at, found = np.frombuffer(ctypes.string_at(code, size.value), np.uint32).tolist(), 5, set()
        slang.spDestroyCompileRequest(request)
        while at < len(words):
            found.add(words[at] & 0xFFFF)
            at += words[at] >> 16
        return found

    return compiled


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_the_spirv_holds_cooperative_matrix_instructions(vulkan, launched, opcodes, adapter):
    x, weights, biases, grad_out = on(vulkan, network(100, (32, 64, 3)))
    with forced({f"vulkan.device.{name}": value for name, value in ADAPTERS[adapter].items()}):
        tw.mlp(x, weights, biases)
        tw.mlp_backward(x, weights, biases, grad_out)
        tw.linear(x, weights[0])
    kernels = {variant.path.stem: variant for variant in launched}
    for name in ("forward", "backward", "linear"):
        assert opcodes(kernels[name]) >= MATRIX_OPCODES, name
    assert not opcodes(kernels["convert"]) & MATRIX_OPCODES


@pytest.mark.parametrize("width", [64, 128])
def test_a_fused_network_is_one_launch_and_stores_no_activation(vulkan, launched, width):
    x, weights, _, grad_out = on(vulkan, network(1 << 15, (32, width, width, width, 16)))
    pool = x.owner.pool
    pool.forget_peak()
    before = pool.held_bytes
    y = tw.mlp(x, weights)
    dx, _, _ = tw.mlp_backward(x, weights, None, grad_out)
    assert [variant.path.stem for variant in launched] == ["pack", "forward", "convert", "pack", "backward"]
    # A single activation would be 4 MB or more.
    assert pool.most_held_bytes - before < y.nbytes + dx.nbytes + (1 << 20)


def test_every_activation_and_slope(vulkan, tmp_path):
    """In one shader: a software driver takes seconds to compile a network for each."""
    source = tmp_path / "formulas.slang"
    source.write_text("""#from "ops/activation/shaders/formulas.slang" import helpers, SLOPES, VALUES
        {{ helpers() }}
        void run(uint group, uint thread) {
            let a = x_load(group);
            #for name in NAMES
            y_store({{ 2 * loop.index0 }} * params.groups + group, {{ VALUES[name] }});
            y_store({{ 2 * loop.index0 + 1 }} * params.groups + group, {{ SLOPES[name] }});
            #endfor
        }""")
    x = np.float32([*np.linspace(-6, 6, 49), 1e-4, -1e-3, 0.049, 0.051, -20, 20, -80, 80, np.nan])
    y = tw.zeros((len(ACTIVATIONS), 2, len(x)), device=vulkan)
    launch(source, len(x), reads={"x": on(vulkan, x)}, writes={"y": y}, constants={"THREADS": 1, "NAMES": ACTIVATIONS})
    for name, actual in zip(ACTIVATIONS, y.numpy(), strict=True):
        with np.errstate(all="ignore"):
            expected = [function(x.astype(np.float64), name) for function in (activate, slope)]
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=5e-6, err_msg=str(name))


def test_padding_spoils_nothing(vulkan):
    """A padding row of zeros would overflow in the first layer, and an infinite input makes padding columns NaN."""
    x, weights, biases, grad_out = network(3, (1, 2, 1))
    x[:], weights[0][:], biases[0][:] = -1, 20, 20
    assert_matches_the_reference(tw.mlp_backward, [x, weights, biases, grad_out], vulkan, activation="exp")
    x[0] = -np.inf
    assert_matches_the_reference(tw.mlp, [x, weights, biases], vulkan, activation="exp")


def test_tiles_of_several_matrices(vulkan):
    """As on a device whose matrices are not square."""
    with forced({"vulkan.device.tile": 2 * get_device(vulkan).traits().tile}):
        assert_matches_the_reference(tw.mlp, network(37, (15, 13))[:3], vulkan)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(19, 37, 21, 5), (128, 113, 128), (129, 40, 200)])
@pytest.mark.parametrize("tile", [1, 2])
def test_gradients_over_many_blocks(vulkan, sizes, tile):
    options = {"activation": "silu", "output_activation": "tanh"}
    with forced({"vulkan.device.tile": tile * get_device(vulkan).traits().tile}):
        assert_matches_the_reference(tw.mlp_backward, network(60_001, sizes), vulkan, **options)
