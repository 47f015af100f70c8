"""Binds `columns` and `rules` for Triton, and provides `jit_kernel`, which all kernels must use."""

import inspect
import time
from collections.abc import Callable
from functools import partial, reduce
from operator import attrgetter, or_
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from triton.runtime import driver

from .. import columns, compile_warning
from .. import rules as shared_rules
from ..binding import bind_module, compute_source_digest

Block: TypeAlias = tl.tensor  # noqa: UP040  Triton reads annotations, and cannot resolve `type`.
"""A value inside a kernel: a pointer, a number, or a block of either."""

DIGEST = compute_source_digest(excluded_suffix="cpu")
TWO_PROGRAMS_PER_SM = {"num_warps": 8, "maxnreg": 128}
"""Launch options that fit two programs on a multiprocessor, so each hides the other's latency."""

# A first launch that takes longer than this is taken to be a miss in Triton's cache.
_COMPILING_SECONDS = 1.0
_get_address = torch.Tensor.data_ptr
_get_dtype = attrgetter("dtype")
_compiled: dict[tuple[Any, ...], tuple[Any, int]] = {}


class Kernel:
    """A Triton kernel that is launched on its tensors' GPU, with low host overhead.

    Its parameters are tensors, then `int` and `float` numbers, then constants. Triton inspects each
    argument at every launch, so later launches call the compiled kernel directly.
    """

    def __init__(
        self, function: Callable[..., None], unaligned: tuple[str, ...] = (), **options: Any
    ) -> None:
        """`unaligned` names the tensor parameters whose alignment must not cause a recompile."""
        annotations = {
            name: parameter.annotation
            for name, parameter in inspect.signature(function).parameters.items()
        }
        number_names = [
            name for name, annotation in annotations.items() if annotation in (int, float)
        ]
        self._tensor_count = [*annotations.values()].count(Block)
        self._first_constant = self._tensor_count + len(number_names)
        assert [*annotations][self._tensor_count : self._first_constant] == number_names
        self._function = triton.jit(
            function, do_not_specialize=number_names, do_not_specialize_on_alignment=unaligned
        )
        # Triton warns if fusion is left to its default, which changes between releases.
        self._options = {"enable_fp_fusion": True} | options

    def __call__(self, program_count: int, *arguments: Any) -> None:
        """Launches `program_count` programs on the current stream of the first tensor's GPU."""
        tensors = arguments[: self._tensor_count]
        device_index = tensors[0].get_device()
        if device_index >= 0 and device_index != driver.active.get_current_device():
            with torch.cuda.device(device_index):
                return self(program_count, *arguments)
        addresses = [*map(_get_address, tensors)]
        key = self, device_index, *map(_get_dtype, tensors), *arguments[self._first_constant :]
        if reduce(or_, addresses) % 16:
            key += tuple(address % 16 > 0 for address in addresses)
        if cached := _compiled.get(key):
            compiled, end = cached
            other_arguments = arguments[self._tensor_count : end]
            stream = driver.active.get_current_stream(device_index)
            compiled[program_count, 1, 1](*addresses, *other_arguments, stream=stream)
        elif compiled := self._launch_through_triton(program_count, arguments):
            # The signature lists constants only in the releases whose launcher takes them.
            _compiled[key] = compiled, len(compiled.src.signature)

    def _launch_through_triton(self, program_count: int, arguments: tuple[Any, ...]) -> Any:
        """Returns the compiled kernel, or None in Triton's interpreter."""
        function = self._function
        start_time = time.perf_counter()
        if isinstance(function, triton.JITFunction) and not function.cache_key.endswith(DIGEST):
            function.hash = function.cache_key + DIGEST
        compiled = function[(program_count,)](*arguments, **self._options)
        if compiled and time.perf_counter() - start_time > _COMPILING_SECONDS:
            compile_warning.warn_once("Triton")
        return compiled


def jit_kernel(**options: Any) -> Callable[[Callable[..., None]], Kernel]:
    """Decorates a kernel. The options are `Kernel`'s and Triton's, such as `num_warps`."""
    return partial(Kernel, **options)


def count_blocks(count: int, size: tl.constexpr) -> int:
    """Returns how many blocks of a constant `size` cover `count`. Triton's own `cdiv` is slow."""
    return -(-count // size.value)


@triton.jit
def float_from_bits(bits: Block) -> Block:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def float_to_bits(value: Block) -> Block:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def round_to_nearest(value: Block) -> Block:
    return tl.floor(value + 0.5).to(tl.int32)


c = bind_module(columns, triton.jit, tl.constexpr)
rules = bind_module(
    shared_rules, triton.jit, tl.constexpr, ops=tl, Number=Block, float_from_bits=float_from_bits,
    float_to_bits=float_to_bits, round_to_nearest=round_to_nearest,
)  # fmt: skip
