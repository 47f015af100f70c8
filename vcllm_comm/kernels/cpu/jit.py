"""Compiles kernels with Numba, which needs no system compiler.

The kernels allocate nothing and index through pointers, which avoids reference counting and checks
for negative indices.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import event
from numba.core.base import BaseContext
from numba.core.registry import cpu_target
from numba.core.typing import Signature
from numba.extending import intrinsic

from .. import compile_warning, scalars
from .. import rules as shared_rules
from ..binding import bind_module, compute_source_digest

Pointer = Any

REGISTER_VALUES = 16 if "+avx512bw" in cpu_target.target_context.codegen().magic_tuple()[2] else 8
"""The number of 32-bit values in one of this CPU's vector registers, or in two of 128 bits."""

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_DIGEST = compute_source_digest(excluded_suffix="cuda")


class _CompileListener(event.Listener):
    def on_start(self, compile_event: event.Event) -> None:
        if compile_event.data["dispatcher"].py_func.__module__.startswith("vcllm_comm."):
            compile_warning.warn_once("Numba")

    def on_end(self, _: event.Event) -> None:
        pass


event.register("numba:compile", _CompileListener())


def jit_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a kernel that Python calls, and caches the result on disk."""
    function.__qualname__ += f"_{_DIGEST}"
    dispatcher = numba.njit(function, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # With no cache directory, each process recompiles.
        dispatcher.enable_caching()
    return dispatcher


def jit_helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function that only other compiled functions call."""
    return numba.njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def jit_fastmath(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jit_helper`, but operations may be reordered or fused, which vectorises sums."""
    fastmath = {"reassoc", "contract", "nsz"}
    return numba.njit(
        function, fastmath=fastmath, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS
    )


def jit_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    return numba.njit(
        function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS
    )


@intrinsic
def get_pointer(_: Any, values: types.Type, index: types.Type) -> Any:
    """Returns a pointer to entry `index` of `values`: a flattened array or a pointer."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        start, offset = arguments
        if isinstance(values, types.Array):
            start = context.make_array(values)(context, builder, start).data
        return builder.gep(start, [offset])

    return types.CPointer(values.dtype)(values, types.intp), generate_code


def _create_cast(source_type: types.Type, target_type: types.Type) -> Callable[..., Any]:
    def resolve_types(_: Any, value: types.Type) -> Any:
        def generate_code(
            context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]
        ) -> ir.Value:
            convert = builder.inttoptr if source_type == types.intp else builder.bitcast
            return convert(arguments[0], context.get_value_type(target_type))

        return target_type(source_type), generate_code

    return intrinsic(resolve_types)


float_from_bits = _create_cast(types.int32, types.float32)
float_to_bits = _create_cast(types.float32, types.int32)
to_float_pointer = _create_cast(types.intp, types.CPointer(types.float32))
to_half_pointer = _create_cast(types.intp, types.CPointer(types.uint16))
as_half_pointer = _create_cast(types.CPointer(types.float32), types.CPointer(types.uint16))

ops = bind_module(scalars, jit_inline, math=math)
rules = bind_module(
    shared_rules, jit_inline, ops=ops, float_from_bits=float_from_bits, float_to_bits=float_to_bits,
    round_to_nearest=ops.round_to_nearest,
)  # fmt: skip
