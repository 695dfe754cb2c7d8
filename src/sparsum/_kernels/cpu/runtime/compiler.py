"""Turns a kernel's body into machine code, for one combination of argument types.

Numba types each function and writes its LLVM IR. Left alone it would also optimise and assemble every helper by
itself. Here that is done once, on the linked kernel.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import llvmlite.binding as llvm
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler, typed_passes, untyped_passes
from numba.core.codegen import CPUCodeLibrary
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target

from sparsum._kernels.cpu.runtime.host import target_machine
from sparsum._kernels.cpu.runtime.intrinsics import I64, LanesType, Typed, intrinsic
from sparsum._kernels.cpu.runtime.storage import pointer_to

Function = TypeVar("Function", bound=Callable[..., Any])

# A launch hands its threads one block of int64 words: this header, the arguments, and a counter for each worker.
FIRST_CHUNK, CHUNKS, WORKERS, CHUNK_COUNT, STATUS, COUNTERS, BODY, ARGUMENTS = range(8)
# The kind of an argument that points at the block itself.
BLOCK = "block"


class Task(NamedTuple):
    """One share of a launch. Results may depend on `chunk`; `worker` only picks scratch memory."""

    chunk: int
    chunks: int
    worker: int


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    """The passes that kernels need. They have no closures, arrays, `with` blocks or exceptions."""

    def define_pipelines(self) -> list[Any]:
        passes = PassManager("kernel")
        for step in (
            *(untyped_passes.TranslateByteCode, untyped_passes.FixupArgs, untyped_passes.IRProcessing),
            *(untyped_passes.DeadBranchPrune, untyped_passes.ReconstructSSA),
            *(typed_passes.NopythonTypeInference, typed_passes.PreLowerStripPhis, typed_passes.IRLegalization),
            *(typed_passes.AnnotateTypes, typed_passes.NativeLowering, typed_passes.NoPythonBackend),
        ):
            passes.add_pass(step, step.name())
        passes.finalize()
        return [passes]


class _Fragment(CPUCodeLibrary):  # type: ignore[misc]
    """IR that is only ever linked into a kernel."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = str(target_machine().target_data)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@functools.cache
def _lowered(function: Callable[..., Any], arguments: tuple[Any, ...], is_inline: bool) -> Any:
    flags = compiler.Flags()
    # Kernels neither allocate nor raise.
    flags.nrt, flags.error_model, flags.forceinline = False, "numpy", is_inline
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _Fragment(target.codegen(), function.__name__)
    return compiler.compile_extra(typing, target, function, arguments, None, flags, {}, library, _Pipeline)


def _helper(function: Function, is_inline: bool) -> Function:
    def call(typing: Any, *given: Any) -> Typed:
        # Integers arrive as int64, so that a helper is compiled once however its callers came by them.
        arguments = tuple(types.int64 if isinstance(x, types.Integer) else x for x in given)
        lowered = _lowered(function, arguments, is_inline)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            context.add_linking_libs([lowered.library])
            result = context.call_internal(
                builder, lowered.fndesc, lowered.signature, cgutils.unpack_tuple(builder, args[0])
            )
            if not is_inline:
                builder.module.get_global(lowered.fndesc.mangled_name).attributes.add("noinline")
            return result

        return lowered.signature.return_type(types.StarArgTuple.from_types(arguments)), generate

    call.__name__ = function.__name__
    return cast(Function, intrinsic(call))


def inline(function: Function) -> Function:
    """Make a function callable from kernels. An argument that is None drops the branches that test for it."""
    return _helper(function, is_inline=True)


def out_of_line(function: Function) -> Function:
    """As `inline`, for a rare case whose code would only crowd the loop that calls it."""
    return _helper(function, is_inline=False)


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        record, *fields = kind
        return types.BaseTuple.from_types([_numba_type(field) for field in fields], record)
    if isinstance(kind, torch.dtype) or kind == BLOCK:
        return pointer_to(torch.int64 if kind == BLOCK else kind)
    if isinstance(kind, int):
        return LanesType(kind)
    return types.none if kind is None else types.int64


def _entry_point(name: str, lowered: Any, takes_block: bool) -> Any:
    """`int64 name(int64 chunk, int64 worker, int64 *block)`, which unpacks the block and calls the body."""
    context = lowered.target_context
    module = context.create_module(name)
    function = ir.Function(module, ir.FunctionType(I64, [I64, I64, I64.as_pointer()]), name)
    builder, (chunk, worker, block) = ir.IRBuilder(function.append_basic_block()), function.args
    places = iter(range(ARGUMENTS, 1 << 16))

    def unpacked(kind: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            return context.make_tuple(builder, kind, [unpacked(field) for field in kind])
        word = builder.load(builder.gep(block, [I64(next(places))]))
        return word if kind == types.int64 else builder.inttoptr(word, context.get_value_type(kind))

    task, *kinds = lowered.signature.args
    arguments = [context.make_tuple(builder, task, [chunk, builder.load(builder.gep(block, [I64(CHUNKS)])), worker])]
    arguments += [block] if takes_block else [unpacked(kind) for kind in kinds]
    _, result = context.call_internal_no_propagate(builder, lowered.fndesc, lowered.signature, arguments)
    builder.ret(context.cast(builder, result, lowered.signature.return_type, types.int64))
    return module


def compile_variant(body: Callable[..., int], kinds: tuple[Any, ...], name: str) -> bytes:
    """An object file whose function `name` runs one chunk of `body` on arguments of these kinds."""
    lowered = _lowered(body, tuple(map(_numba_type, ((Task, int, int, int), *kinds))), True)
    library = _Fragment(lowered.target_context.codegen(), name)
    library.add_ir_module(_entry_point(name, lowered, kinds == (BLOCK,)))
    library.add_linking_library(lowered.library)
    library.finalize()
    module = library.get_function(name).module
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != name and not symbol.is_declaration:
            symbol.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization, tuning.slp_vectorization = True, False
    passes = llvm.create_pass_builder(target_machine(), tuning)
    passes.getModulePassManager().run(module, passes)
    return target_machine().emit_object(module)  # type: ignore[no-any-return]
