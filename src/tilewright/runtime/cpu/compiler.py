"""Turns a kernel into machine code for any target. numba types and lowers it, and LLVM does the rest.

numba's own pipeline would compile each function apart, and only for this processor. Here their IR is collected
instead, and made into one object file that needs nothing of numba to run.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import compiler, types
from numba.core.codegen import CodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, make_attribute_wrapper, models, register_model

from tilewright.runtime.cpu import simd
from tilewright.runtime.cpu.kernel import Static, subroutines
from tilewright.runtime.cpu.simd import Value, View
from tilewright.runtime.cpu.targets import Target

_INT64, _BYTES = ir.IntType(64), ir.IntType(8).as_pointer()
_SCALARS = {int: types.int64, float: types.float32, bool: types.boolean, type(None): types.none}
_target: Target
_registered: set[Callable[..., Any]] = set()
_compiled: dict[tuple[Any, ...], Any] = {}
_results: dict[tuple[Any, ...], types.Type] = {}


class ViewType(types.Type):
    def __init__(self, element: str, ndim: int) -> None:
        self.element, self.ndim = element, ndim
        super().__init__(f"View({element}, {ndim})")


class StaticType(types.Dummy):
    def __init__(self, value: object) -> None:
        self.value = value
        super().__init__(f"Static({value!r})")


@register_model(ViewType)
class _ViewModel(models.StructModel):
    def __init__(self, manager: Any, kind: ViewType) -> None:
        sizes = types.UniTuple(types.int64, kind.ndim)
        super().__init__(manager, kind, [("data", types.voidptr), ("shape", sizes), ("strides", sizes)])


register_model(StaticType)(models.OpaqueModel)
make_attribute_wrapper(ViewType, "shape", "shape")


class _Library(CodeLibrary):
    """Keeps IR, and compiles none."""

    def __init__(self) -> None:
        super().__init__(cpu_target.target_context.codegen(), "kernel")
        self.modules: list[ir.Module] = []
        self.needs: list[Any] = []
        # numba 0.63 expects this of every library, and sets it only on its own.
        self._reload_init: set[Any] = set()

    def add_ir_module(self, module: ir.Module) -> None:
        self.modules.append(module)

    def add_linking_library(self, library: Any) -> None:
        self.needs.append(library)

    def finalize(self) -> None:
        """There is nothing to finish."""

    get_function = get_llvm_str = get_asm_str = None


def compile_kernel(function: Callable[..., Any], kinds: Sequence[Any], target: Target, symbol: str) -> bytes:
    """An object file with `int64 symbol(int64 *arguments, int64 first, int64 last, float *scratch)`."""
    global _target
    with global_compiler_lock:
        _target = target
        _register_new_functions()
        lowered = _lower(function, (types.int64, types.int64, ViewType("float32", 1), *map(_type_of, kinds)))
        module = llvm.parse_assembly(str(_entry(lowered, symbol)))
        for text in _sources(lowered.library, set()):
            module.link_in(llvm.parse_assembly(text))
        # Only subroutines are asked for again.
        del _compiled[function, lowered.signature.args, target]
        return _machine_code(module, target, symbol)


def _type_of(kind: Any) -> types.Type:
    if isinstance(kind, Static):
        return StaticType(kind.value)
    return ViewType(kind[0].name, kind[1]) if isinstance(kind, tuple) else _SCALARS[kind]


def _lower(function: Callable[..., Any], arguments: tuple[types.Type, ...]) -> Any:
    if (key := (function, arguments, _target)) not in _compiled:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.nrt, flags.error_model = False, "numpy"
        contexts = cpu_target.typing_context, cpu_target.target_context
        _compiled[key] = compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library=_Library())
    return _compiled[key]


def _sources(library: Any, seen: set[int]) -> list[str]:
    if id(library) in seen:
        return []
    seen.add(id(library))
    if not isinstance(library, _Library):
        # One of numba's built-ins, which it has optimised already.
        return [str(library._get_module_for_linking())]
    return [*map(str, library.modules), *(text for each in library.needs for text in _sources(each, seen))]


def _entry(lowered: Any, symbol: str) -> ir.Module:
    context = cpu_target.target_context
    module = context.create_module("entry")
    function = ir.Function(module, ir.FunctionType(_INT64, [_BYTES, _INT64, _INT64, _BYTES]), symbol)
    builder, (data, first, last, scratch) = ir.IRBuilder(function.append_basic_block()), function.args
    with simd.emitting(builder, _target):
        block = View(data, "int64", (0,))
        words = (block[at] for at in range(1 << 10))

        def unpacked(kind: types.Type) -> Any:
            if isinstance(kind, ViewType):
                address, *sizes = (next(words) for _ in range(2 * kind.ndim))
                return View(
                    builder.inttoptr(address.llvm, _BYTES), kind.element, sizes[: kind.ndim], sizes[kind.ndim :]
                )
            if kind == types.float32:
                return next(words).to("int32").bitcast("float32")
            return next(words) if kind == types.int64 else next(words) != 0 if kind == types.boolean else None

        values = [Value(first), Value(last), View(scratch, "float32", (1 << 40,))]
        values += map(unpacked, lowered.signature.args[3:])
        arguments = [
            _to_numba(context, value, kind) for value, kind in zip(values, lowered.signature.args, strict=True)
        ]
        _, code = context.call_internal_no_propagate(builder, lowered.fndesc, lowered.signature, arguments)
        if (kind := lowered.signature.return_type) != types.none and not isinstance(kind, types.Integer):
            raise TypeError(f"a kernel returns nothing, or on every path a fault's code or 0; got {kind}")
        builder.ret(_INT64(0) if kind == types.none else Value(code).to("int64").llvm)
    return module


def _machine_code(module: Any, target: Target, symbol: str) -> bytes:
    triple = llvm.get_process_triple()
    if target.architecture and not triple.replace("arm64", "aarch64").startswith(target.architecture):
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        triple = f"{target.architecture}-unknown-linux-gnu"
    # Before LLVM 22, whole AVX-512 registers are a feature of their own.
    wide = ("evex512",) if "avx512f" in target.features and llvm.llvm_version_info < (22,) else ()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu="x86-64-v3" if target.architecture == "x86_64" else "",
        features=",".join(f"+{feature}" for feature in target.features + wide),
        opt=3, reloc="static" if triple.startswith("x86") else "default", codemodel="jitdefault", jit=True,
    )  # fmt: skip
    module.triple, module.data_layout = triple, str(machine.target_data)
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name != symbol:
            each.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # Vector code is unrolled by hand, and packed by hand.
    tuning.loop_vectorization, tuning.loop_unrolling, tuning.slp_vectorization = True, False, False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    for each in (*module.functions, *module.global_variables):
        if each.is_declaration and each.name.startswith(("numba", "NRT", "Py", "_Py")):
            raise TypeError(f"a kernel cannot use {each.name}, which is a part of numba's run time")
    return bytes(machine.emit_object(module))


def _from_numba(builder: ir.IRBuilder, value: Any, kind: types.Type) -> Any:
    """As vector code sees it."""
    if isinstance(kind, StaticType):
        return kind.value
    if isinstance(kind, ViewType):
        shape, strides = (
            [Value(builder.extract_value(value, [at, axis])) for axis in range(kind.ndim)] for at in (1, 2)
        )
        return View(builder.extract_value(value, 0), kind.element, shape, strides[:-1])
    if isinstance(kind, types.SliceType):
        if kind.has_step:
            raise TypeError("a view's slice has no step")
        return slice(*(Value(builder.extract_value(value, at)) for at in range(2)))
    if isinstance(kind, types.BaseTuple):
        return tuple(_from_numba(builder, builder.extract_value(value, at), each) for at, each in enumerate(kind))
    if isinstance(kind, types.Literal):
        return kind.literal_value
    return None if kind == types.none else Value(value)


def _to_numba(context: Any, value: Any, kind: types.Type) -> ir.Value:
    builder = simd.builder()
    if isinstance(value, View):
        view = context.make_helper(builder, kind)
        view.data = value.data
        sizes = types.UniTuple(types.int64, kind.ndim)
        view.shape, view.strides = _to_numba(context, value.shape, sizes), _to_numba(context, value.strides, sizes)
        return view._getvalue()
    if isinstance(value, tuple):
        return context.make_tuple(builder, kind, [_to_numba(context, *pair) for pair in zip(value, kind, strict=True)])
    return context.get_dummy_value() if value is None else simd.full(value, str(kind)).llvm


def _numba_type(value: Any) -> types.Type:
    if isinstance(value, View):
        return ViewType(value.dtype, len(value.shape))
    if isinstance(value, tuple):
        return types.Tuple([_numba_type(each) for each in value])
    if isinstance(value, Value):
        return types.boolean if value.dtype == "bool" else getattr(types, value.dtype)
    return _SCALARS[type(value)]


def _emit(function: Callable[..., Any], builder: ir.IRBuilder, kinds: Any, values: Any) -> Any:
    return function(*(_from_numba(builder, value, kind) for value, kind in zip(values, kinds, strict=True)))


def _result_type(function: Callable[..., Any], kinds: tuple[types.Type, ...]) -> types.Type:
    """Found by emitting the function where its code is thrown away."""
    if inspect.signature(function).return_annotation is None:
        return types.none
    if (key := (function, kinds)) not in _results:
        arguments = [cpu_target.target_context.get_value_type(kind) for kind in kinds]
        trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), arguments), "trial")
        builder = ir.IRBuilder(trial.append_basic_block())
        with simd.emitting(builder, _target):
            _results[key] = _numba_type(_emit(function, builder, kinds, trial.args))
    return _results[key]


def _register(
    key: Any, result: Callable[[tuple[types.Type, ...]], Any], lower: Callable[..., Any], *takes: Any
) -> None:
    def generic(self: Any, kinds: tuple[types.Type, ...], keywords: Any) -> Any:
        return None if keywords or (takes and not (kinds and isinstance(kinds[0], takes[0]))) else result(kinds)

    template = type("Template", (AbstractTemplate,), {"key": key, "generic": generic, "prefer_literal": True})
    infer_global(key, types.Function(template))
    lower_builtin(key, *(takes or [types.VarArg(types.Any)]))(lower)


def _register_simd(key: Any, function: Callable[..., Any], *takes: Any) -> None:
    def lower(context: Any, builder: ir.IRBuilder, types_of: Any, values: Any) -> ir.Value:
        with simd.emitting(builder, _target):
            return _to_numba(context, _emit(function, builder, types_of.args, values), types_of.return_type)

    def result(kinds: tuple[types.Type, ...]) -> Any:
        kinds = tuple(types.unliteral(kind) if isinstance(kind, types.SliceType) else kind for kind in kinds)
        return signature(_result_type(function, kinds), *kinds)

    _register(key, result, lower, *takes)


def _register_subroutine(function: Callable[..., Any]) -> None:
    def result(kinds: tuple[types.Type, ...]) -> Any:
        plain = (kind if isinstance(kind, types.StringLiteral) else types.unliteral(kind) for kind in kinds)
        return _lower(function, tuple(plain)).signature

    def lower(context: Any, builder: ir.IRBuilder, types_of: Any, values: Any) -> ir.Value:
        lowered = _lower(function, types_of.args)
        context.add_linking_libs([lowered.library])
        return context.call_internal_no_propagate(builder, lowered.fndesc, lowered.signature, values)[1]

    _register(function, result, lower)


def _register_new_functions() -> None:
    for function in {*simd.simd_functions, *subroutines} - _registered:
        _register_subroutine(function) if function in subroutines else _register_simd(function, function)
        _registered.add(function)


def _get(view: View, index: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    if isinstance(last := parts[-1], slice) and last.stop is not None:
        # numba gives a slice with no end the largest integer.
        size = view.shape[len(parts) - 1]
        parts = (*parts[:-1], slice(last.start, simd.where(size < last.stop, size, last.stop)))
    return view[parts]


def _set(view: View, index: Any, value: Any) -> None:
    view[index] = value


def _length(view: View) -> Any:
    return view.shape[0]


_register_simd(operator.getitem, _get, ViewType, types.Any)
_register_simd(operator.setitem, _set, ViewType, types.Any, types.Any)
_register_simd(len, _length, ViewType)
