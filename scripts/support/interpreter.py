"""Runs the Triton kernels on CPU tensors, in an interpreter patched to match a GPU's semantics.

Import this before Triton, which chooses its interpreter once for a whole process.
"""

import importlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from vcllm_comm import kernels
from vcllm_comm.kernels.batch import TileOffsetCache

SECTOR_BYTES = 32
"""The minimum size of a GPU memory transaction."""

moved_bytes: Counter[str] = Counter()
"""By kernel: the bytes of the sectors that each launch read, plus those that it wrote."""

_Builder = interpreter.InterpreterBuilder
_TF32_BITS = np.uint32(0xFFFFE000)
_registered_tensors: dict[int, torch.Tensor] = {}


class _Launch:
    """Records the sectors that a launch accesses, and raises on any address outside its tensors."""

    current: "_Launch"

    def __init__(self, arguments: Iterable[Any]) -> None:
        tensors = [
            tensor
            for tensor in (*arguments, *_registered_tensors.values())
            if torch.is_tensor(tensor)
        ]
        spans = sorted((tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors)
        self._starts, ends = np.array(spans, np.uint64).T
        self._ends = np.maximum.accumulate(ends)
        self.read: list[np.ndarray] = []
        self.written: list[np.ndarray] = []

    def record_access(
        self,
        pointers: interpreter.TensorHandle,
        mask: interpreter.TensorHandle,
        *access_logs: list[np.ndarray],
    ) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        sectors = addresses // SECTOR_BYTES
        sectors = sectors[np.diff(sectors, prepend=0) != 0]
        span_indices = np.searchsorted(self._starts, addresses, side="right") - 1
        if (span_indices < 0).any() or (addresses >= self._ends[span_indices]).any():
            raise IndexError("A kernel accessed an address outside its tensors.")
        for access_log in access_logs:
            access_log.append(sectors)

    def count_moved_bytes(self) -> int:
        accessed_sectors = (
            np.concatenate(sectors) for sectors in (self.read, self.written) if sectors
        )
        return SECTOR_BYTES * sum(len(np.unique(sectors)) for sectors in accessed_sectors)


@contextmanager
def use_interpreted_kernels(lanes_per_program: int = 128) -> Iterator[None]:
    """Run the CUDA kernels on CPU tensors, and fill new memory with NaN or the largest integer.

    The interpreter's time is proportional to the instruction count, so rANS gets more lanes per
    program than on a GPU.
    """

    def record_tensors(
        placer: TileOffsetCache, tensors: Any, original: Any = TileOffsetCache.get_offsets
    ) -> Any:
        blocks = (
            block
            for tensor_or_stack in tensors
            for block in ([tensor_or_stack] if tensor_or_stack.is_contiguous() else tensor_or_stack)
        )
        _registered_tensors.update((block.data_ptr(), block) for block in blocks)
        return original(placer, tensors)

    def count_zeros(
        *arguments: Any, create_zeros: Any = torch.zeros, **options: Any
    ) -> torch.Tensor:
        tensor = create_zeros(*arguments, **options)
        moved_bytes["torch.zeros"] += tensor.nbytes
        return tensor

    rans = importlib.import_module("vcllm_comm.codec.engines.quant.on_cuda.rans")
    with ExitStack() as stack:
        for patch in (
            mock.patch.object(
                kernels, "import_device_module", lambda _, name, __: importlib.import_module(name)
            ),
            mock.patch.object(TileOffsetCache, "get_offsets", record_tensors),
            mock.patch.object(torch, "zeros", count_zeros),
            mock.patch.object(rans, "_LANES", tl.constexpr(lanes_per_program)),
            np.errstate(all="ignore"),
        ):
            stack.enter_context(patch)
        stack.callback(_registered_tensors.clear)
        stack.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)
        yield


def _record_launch(
    executor: interpreter.GridExecutor,
    *arguments: Any,
    original: Callable[..., Any],
    **options: Any,
) -> None:
    _Launch.current = launch = _Launch([*arguments, *options.values()])
    original(executor, *arguments, **options)
    moved_bytes[executor.fn.__name__.strip("_")] += launch.count_moved_bytes()


def _record_load(
    builder: interpreter.InterpreterBuilder,
    pointers: interpreter.TensorHandle,
    mask: interpreter.TensorHandle,
    *rest: Any,
    original: Callable[..., Any],
) -> Any:
    _Launch.current.record_access(pointers, mask, _Launch.current.read)
    return original(builder, pointers, mask, *rest)


def _record_store(
    builder: interpreter.InterpreterBuilder,
    pointers: interpreter.TensorHandle,
    value: Any,
    mask: interpreter.TensorHandle,
    *rest: Any,
    original: Callable[..., Any],
) -> Any:
    _Launch.current.record_access(pointers, mask, _Launch.current.written)
    return original(builder, pointers, value, mask, *rest)


def _record_atomic(
    builder: interpreter.InterpreterBuilder,
    operation: Any,
    *arguments: Any,
    original: Callable[..., Any],
) -> Any:
    pointers, _, mask, *_ = arguments
    _Launch.current.record_access(pointers, mask, _Launch.current.read, _Launch.current.written)
    return original(builder, operation, *arguments)


def _reverse_program_order(
    builder: interpreter.InterpreterBuilder, x: int, y: int, z: int, original: Callable[..., Any]
) -> None:
    original(builder, builder.grid_dim[0] - 1 - x, y, z)


def _compute_dot(
    builder: interpreter.InterpreterBuilder, *arguments: Any, original: Callable[..., Any]
) -> Any:
    left, right, total, precision, *rest = arguments
    if precision.name == "TF32" and left.data.dtype == np.float32:
        truncated = (
            (operand.data.view(np.uint32) & _TF32_BITS).view(np.float32)
            for operand in (left, right)
        )
        left, right = (interpreter.TensorHandle(operand, tl.float32) for operand in truncated)
    return original(builder, left, right, total, precision, *rest)


def _cast_with_rounding(
    builder: interpreter.InterpreterBuilder, values: Any, dtype: Any, original: Callable[..., Any]
) -> Any:
    """A GPU rounds to the nearest bfloat16, whereas the interpreter truncates."""
    if (values.dtype.scalar, dtype.scalar) != (tl.float32, tl.bfloat16):
        return original(builder, values, dtype)
    rounded = torch.tensor(values.data).bfloat16().view(torch.uint16)
    return interpreter.TensorHandle(rounded.numpy(), tl.bfloat16)


def _defer_to_tensor(constant: Any, other: Any, original: Callable[..., Any]) -> Any:
    """Defer `constant * tensor` to the tensor's reflected operator, as the compiler does."""
    return NotImplemented if isinstance(other, tl.tensor) else original(constant, other)


def _wrap_method(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(
        owner, name, lambda *arguments, **options: wrapper(*arguments, **options, original=original)
    )


@cache
def _patch_language_once(function: Any, patch: Any = interpreter._patch_lang) -> Any:
    """Cache the language patch, which the interpreter reapplies on every helper call, slowly."""
    patch(function)
    return interpreter._LangPatchScope()


def _call_helper(helper: Any, *arguments: Any, **options: Any) -> Any:
    _patch_language_once(helper.fn)
    return helper.rewrite()(*arguments, **options)


def _init_block_type(instance: Any, element: Any, shape: Any, original: Callable[..., Any]) -> None:
    """Copies the fields of an equal type, since computing them is slow."""
    if (key := (element.name, *shape)) not in _field_cache:
        original(instance, element, shape)
        _field_cache[key] = vars(instance)
    vars(instance).update(_field_cache[key])


def _init_tensor(instance: Any, handle: Any, dtype: Any, original: Callable[..., Any]) -> None:
    if dtype.name not in _field_cache:
        original(instance, None, dtype)
        _field_cache[dtype.name] = dict(vars(instance))
    vars(instance).update(_field_cache[dtype.name], handle=handle)


_field_cache: dict[Any, dict[str, Any]] = {}
_wrap_method(tl.block_type, "__init__", _init_block_type)
_wrap_method(tl.tensor, "__init__", _init_tensor)
interpreter._patch_lang = _patch_language_once
interpreter.InterpretedFunction.__call__ = _call_helper
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
_wrap_method(interpreter.GridExecutor, "__call__", _record_launch)
_wrap_method(_Builder, "create_masked_load", _record_load)
_wrap_method(_Builder, "create_masked_store", _record_store)
_wrap_method(_Builder, "create_atomic_rmw", _record_atomic)
_wrap_method(_Builder, "set_grid_idx", _reverse_program_order)
_wrap_method(_Builder, "create_dot", _compute_dot)
_wrap_method(_Builder, "cast_impl", _cast_with_rounding)
for _name in ("__add__", "__sub__", "__mul__", "__truediv__"):
    _wrap_method(tl.constexpr, _name, _defer_to_tensor)
# The interpreter would give a comparison's result the dtype of what was compared.
_Builder.create_splat = lambda _, block_type, value: interpreter.TensorHandle(
    np.full(block_type.shape, value.data.flat[0]), value.dtype.scalar
)
# A GPU's minimum and maximum ignore NaN.
_Builder.create_minnumf = lambda builder, left, right: builder.binary_op(left, right, np.fmin)
_Builder.create_maxnumf = lambda builder, left, right: builder.binary_op(left, right, np.fmax)
# Sums wrap around on a GPU. The interpreter widens them, and then rejects their dtype.
interpreter.ReduceOps.sum = lambda reduction, values: reduction.to_tensor(
    values.handle.data.sum(reduction.axis, values.handle.data.dtype, keepdims=reduction.keep_dims),
    values.dtype,
)
