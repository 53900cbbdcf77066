"""The choice of wgpu or Dawn, and what must hold on both. A process has only one, so Dawn's sample runs in another."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from adapters import LAVAPIPE, launches, uses_tensor_cores
from case_plan import needs_gpu
from typer.testing import CliRunner

import tilewright as tw
from tilewright.check import run_case
from tilewright.check.compare import CheckError
from tilewright.cli.commands import build_app
from tilewright.ops import elementwise
from tilewright.ops._common import catalog
from tilewright.runtime.faults import Fault
from tilewright.runtime.registry import get_device
from tilewright.runtime.rules import forced
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.runtime.webgpu.matrix import Matrix, best_matrix
from tilewright.runtime.webgpu.native import implementation

TESTS = Path(__file__).parents[1]
ELSEWHERE = (
    "llm/test_families.py::test_float32_logits_and_greedy_tokens[webgpu-llama]",
    "llm/test_activation_range.py",
    "llm/test_upload.py::test_batches_that_straddle_buffers[webgpu]",
    "fields/test_field.py::test_steps_follow_the_cpu_and_each_loss_is_kept[webgpu]",
    "ops/test_mlp_webgpu.py",
    "ops/test_moe_options.py::test_webgpus_first_gemv_picks_the_routes_of_moe_route",
    "runtime/test_threads.py::test_each_runs_a_model[webgpu]",
    "runtime/test_fault_flags.py::test_the_thread_that_caused_it_raises[webgpu]",
    "runtime/test_fault_flags.py::test_a_replay_is_charged_to_the_thread_that_ran_it[webgpu]",
    "runtime/test_exhaustion.py::test_an_array_that_half_fits_leaves_nothing_behind[webgpu]",
)
FAULT = Fault("a test's own fault")


def python(code, choice, hidden=None):
    hide = f"import sys; sys.modules[{hidden!r}] = None\n" if hidden else ""
    environment = os.environ | {"TILEWRIGHT_WEBGPU": choice}
    return subprocess.run([sys.executable, "-c", hide + code], env=environment, capture_output=True, text=True)


@pytest.fixture
def run_shader(tmp_path):
    def run(text, y, groups=1, **options):
        path = tmp_path / "shader.wgsl"
        path.write_text(text)
        launch(path, groups, reads={}, writes={"y": y}, constants={"THREADS": 1}, **options)

    return run


@pytest.fixture
def in_software():
    device = get_device("webgpu")
    if device.info.is_gpu:
        pytest.skip("it needs the software driver, whose memory and time are the host's")
    return device


def test_a_sample_of_the_suite_on_dawn():
    """With every case that uses tensor cores, which wgpu lacks."""
    by_op, names = {}, list(ELSEWHERE)
    for case in catalog.cases():
        if "webgpu" in case.backends and not needs_gpu(case, "webgpu"):
            is_own = any(any(map(uses_tensor_cores, variants)) for _, variants in launches(case, [LAVAPIPE]))
            (names if is_own else by_op.setdefault(case.op, [])).append(f"ops/test_cases.py::test_case[webgpu-{case}]")
    names = [f"{TESTS}/{name}" for name in (*names, *(name for others in by_op.values() for name in others[::10]))]
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::TestEither", *names
    done = subprocess.run(command, env=os.environ | {"TILEWRIGHT_WEBGPU": "dawn"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("choice", "hidden", "name", "loaded"),
    [("", None, "Dawn", "wgpudawn"), ("wgpu", None, "wgpu", "wgpu"), ("", "wgpudawn", "wgpu", "wgpu")],
)
def test_the_choice_is_named_and_alone_is_loaded_in_silence(choice, hidden, name, loaded):
    code = """import sys; from tilewright.runtime.registry import get_device
print(get_device("webgpu").info.description)
print(*filter(sys.modules.get, ("wgpu", "wgpudawn", "pycparser")))"""
    # The first run fills the cache of wgpu's header.
    python(code, choice, hidden)
    done = python(code, choice, hidden)
    description, modules = done.stdout.splitlines()
    assert f"({name} on " in description and ("tilewright[dawn]" in description) == (name == "wgpu")
    assert (modules, done.stderr) == (loaded, "")


@pytest.mark.parametrize(
    ("choice", "hidden", "cause"),
    [
        ("dawn", "wgpudawn", "TILEWRIGHT_WEBGPU=dawn needs wgpudawn: pip install 'tilewright[dawn]'"),
        ("wgpu", "wgpu", "wgpu is not installed"),
        ("metal", None, "TILEWRIGHT_WEBGPU must be wgpu or dawn, got 'metal'"),
    ],
)
def test_a_choice_that_cannot_be_had(choice, hidden, cause):
    done = python("import sys; from tilewright.cli import main; sys.argv[1:] = ['devices']; main()", choice, hidden)
    assert done.returncode and not done.stdout and cause in done.stderr and len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("offered", "can_ask", "best"),
    [
        ([(16, 8, 8, 32, 32), (16, 16, 16, 32, 32)], False, Matrix(16, 16, 16, 32, False)),
        ([(16, 16, 16, 32, 64)], True, Matrix(16, 16, 16, 32, True)),
        ([(16, 16, 16, 32, 64)], False, None),
        ([(64, 16, 16, 64, 64)], True, None),
        ([(16, 16, 16, 128, 128), (8, 8, 8, 4, 4)], True, None),
    ],
)
def test_only_tiles_and_lanes_that_the_kernels_take_are_chosen(offered, can_ask, best):
    assert best_matrix(offered, can_ask) == best


def test_dawns_driver_runs_out_of_memory_and_goes_on():
    """Only Dawn, and only with no validation, hands the driver a size that it must refuse. That turns validation on."""
    code = """import tilewright as tw
from tilewright.runtime.registry import get_device
from tilewright.runtime.webgpu import dawn
dawn._DEVICE_TOGGLES += ("skip_validation",)
try:
    get_device("webgpu")._create_buffer(1 << 46)
except tw.OutOfMemoryError as error:
    print(error)
x = tw.asarray([1.0, 2.0], "float32", device="webgpu")
tw.copy(x[1:], x[:1])
print(x.numpy())"""
    done = python(code, "dawn")
    assert done.stdout == "webgpu:0 is out of memory: 70.4 TB does not fit\n[2. 2.]\n", done.stderr


class TestEither:
    def test_it_is_the_one_that_was_asked_for(self):
        assert implementation.NAME.lower() == os.environ["TILEWRIGHT_WEBGPU"]

    def test_subgroup_matrices_are_granted_where_the_traits_list_them(self, in_software):
        traits = in_software.traits()
        is_dawn = implementation.NAME == "Dawn"
        assert ("chromium-experimental-subgroup-matrix" in in_software.gpu.features) == is_dawn
        assert traits.matrix == (LAVAPIPE["matrix"] if is_dawn else None)
        assert ("8×8×8 tensor cores" if is_dawn else "no tensor cores") in in_software.info.description

    @pytest.mark.parametrize("count", [12, 13, 70])
    def test_params_past_the_limit_of_immediates(self, count, run_shader, monkeypatch):
        """With 12 they just fit 64 bytes. Each launch keeps its own values, in a replay too, and its fault flag."""
        monkeypatch.setattr("tilewright.runtime.webgpu.device._CACHED_PARAMS", 1)
        monkeypatch.setattr("tilewright.runtime.webgpu.device._CACHED_BIND_GROUPS", 1)
        stores = "".join(f"y_store({at}u, params.p{at});" for at in range(count))
        text = f"fn run(group: u32, thread: u32) {{ {stores} if params.p0 < 0.0 {{ flag_fault(); }} }}"
        expected = np.arange(3.0 * count).reshape(3, count)

        def fill(y, values):
            for at, row in enumerate(values.tolist()):
                run_shader(text, y[at], params={f"p{at}": value for at, value in enumerate(row)}, fault=FAULT)
            return y

        with forced({"webgpu.device.immediate_bytes": 64}):
            y, before = tw.zeros((3, count), device="webgpu"), set(get_device("webgpu")._pipelines)
            replay = tw.record(lambda y: fill(y, expected), y)
            np.testing.assert_array_equal(fill(y, expected + 0.5).numpy(), expected + 0.5)
            np.testing.assert_array_equal(replay().numpy(), expected)
            with pytest.raises(IndexError, match="a test's own fault"):
                fill(y, expected - 1).numpy()
        built = [each for variant, each in get_device("webgpu")._pipelines.items() if variant not in before]
        assert {each.has_uniform for each in built} == {count > 12}

    @pytest.mark.parametrize("binding_bytes", [256, 4096])
    @pytest.mark.parametrize(
        ("dtype", "start", "adds"),
        [("float32", 32, False), ("float16", 33, False), ("float16", 32, False), ("float32", 32, True)],
    )
    def test_views_of_one_array_that_are_accessed_in_different_ways(self, dtype, start, adds, binding_bytes, tmp_path):
        path, last = tmp_path / "views.wgsl", "c_add" if adds else "c_store"
        path.write_text(f"""fn run(group: u32, thread: u32) {{
            let values = a_load8(group * 8u, 8u);
            b_store4(group * 4u, 4u, values[0] + values[1]);
            {last}(group, values[0].x);
        }}""")
        expected = np.arange(256.0)
        with forced({"webgpu.device.binding_bytes": binding_bytes}):
            x = tw.asarray(expected, dtype, device="webgpu")
            writes = {"b": Operand(x[176:240], 4, 4), "c": Operand(x[240:], atomic=adds)}
            reads = {"a": Operand(x[start : start + 128], 8, 8)}
            launch(path, 16, reads=reads, writes=writes, constants={"THREADS": 1})
        rows = expected[start : start + 128].reshape(16, 2, 4)
        expected[176:240], expected[240:] = rows.sum(1).ravel(), rows[:, 0, 0] + adds * expected[240:]
        np.testing.assert_array_equal(x.numpy(), expected)

    @pytest.mark.parametrize(
        ("name", "fits_float16"),
        [
            ("attention[tensor cores, a window]", True),
            ("attention[tensor cores, row maxima that keep growing]", True),
            ("attention_packed[tensor cores, fp8 pages]", True),
            ("attention[tensor cores, early values below float16]", False),
            ("attention[tensor cores, probabilities below float16]", False),
            ("attention[tensor cores, keys below float16, and a large scale]", False),
        ],
    )
    def test_attention_needs_float32_only_outside_float16s_range(self, name, fits_float16, monkeypatch):
        """The launch that finishes rows in float32 would otherwise hide tensor cores that finish none."""
        device, dispatch = get_device("webgpu"), get_device("webgpu").dispatch
        monkeypatch.setattr(
            device,
            "dispatch",
            lambda variant, *rest: ("FINISHES", True) in variant.constants or dispatch(variant, *rest),
        )
        passes = fits_float16 or device.traits().matrix is None
        with contextlib.nullcontext() if passes else pytest.raises(CheckError, match="output 0"):
            run_case(next(case for case in catalog.cases() if str(case) == name), "webgpu")

    def test_a_store_far_out_of_bounds_harms_no_other_array(self, run_shader):
        arrays = [tw.zeros(64, device="webgpu") for _ in range(9)]
        text = "fn run(group: u32, thread: u32) { y_store(group, 1.0); y_store(group << 18u, 1.0); }"
        run_shader(text, arrays[4], 4096)
        assert [each.numpy().sum() for each in arrays] == [0] * 4 + [64] + [0] * 4

    def test_a_bad_shader_raises_and_the_device_goes_on(self, run_shader):
        y = tw.asarray([1.0, 2.0], "float32", device="webgpu")
        with pytest.raises(implementation.api.GPUError, match="no_such_function"):
            run_shader("fn run(group: u32, thread: u32) { no_such_function(); }", y)
        assert tw.add(y, y).numpy().tolist() == [2, 4]

    def test_idle_memory_goes_back_to_the_driver(self, in_software):
        x = tw.zeros(64 << 20, device="webgpu")
        in_software.synchronize()
        held = psutil.Process().memory_info().rss
        del x
        in_software.release_idle()
        assert held - psutil.Process().memory_info().rss > 200 << 20

    def test_ctrl_c_during_a_read_is_raised_and_the_read_can_end(self, in_software, run_shader):
        loop = "var a = 0.0; for (var i = 0u; i < 50000u; i++) { a = sin(a) + 1.0; }"
        y = tw.zeros(1, device="webgpu")
        run_shader(f"fn run(group: u32, thread: u32) {{ {loop} y_store(0u, a); }}", y, 200)
        finish, before = in_software.start_read(y), signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.005)
                finish()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
        assert finish()[0] == pytest.approx(1.9346, abs=1e-3)

    def test_the_report_for_a_bug(self, monkeypatch):
        scaled = tw.scaled
        monkeypatch.setattr(elementwise, "scaled", lambda x, factor: scaled(x, factor + 1))
        done = CliRunner().invoke(build_app(), ["check", "scaled", "copy", "--device", "webgpu", "--json"])
        report = json.loads(done.stdout)
        adapter, ops = report["adapters"][report["device"]["name"]], report["ops"]
        assert done.exit_code == 1 and ops["copy"]["passed"] == ops["copy"]["total"] > 0
        assert len(report["failures"]) == ops["scaled"]["total"] - ops["scaled"]["passed"] > 0
        assert all(each["case"].startswith("scaled[") and each["message"] for each in report["failures"])
        assert report["versions"]["tilewright"] == tw.__version__ and report["versions"]["wgpudawn"]
        assert adapter["implementation"] == implementation.NAME and adapter["driver"]["version"]
        assert adapter["limits"]["max-immediate-size"] == report["traits"]["immediate_bytes"]
        assert implementation.SUBGROUPS in adapter["features"]
