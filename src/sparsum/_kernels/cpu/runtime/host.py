"""The CPU that kernels are compiled for, and loading machine code into this process."""

import functools
import platform
from typing import Any

import llvmlite.binding as llvm
from numba.core import config
from numba.core.codegen import get_host_cpu_features


@functools.cache
def cpu() -> tuple[str, str, str]:
    """The triple, name and features. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override the host's."""
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return llvm.get_process_triple(), config.CPU_NAME or llvm.get_host_cpu_name(), features


def has_feature(name: str) -> bool:
    return f"+{name}" in cpu()[2].split(",")


def register_bytes() -> int:
    return 64 if has_feature("avx512f") else 32 if has_feature("avx") else 16


def converts_float16() -> bool:
    """Without such instructions, LLVM would call a library that need not be there."""
    return has_feature("f16c") or platform.machine().lower() in ("aarch64", "arm64")


def _new_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    triple, name, features = cpu()
    target = llvm.Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "pic" if target.name.startswith("ppc") else "default"
    return target.create_target_machine(name, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True)


target_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())  # It owns its machine.


def load(object_file: bytes, name: str) -> int:
    """The address of a function in an object file, which stays loaded."""
    _engine().add_object_file(llvm.ObjectFileRef.from_data(object_file))
    _engine().finalize_object()
    return _engine().get_function_address(name)  # type: ignore[no-any-return]
