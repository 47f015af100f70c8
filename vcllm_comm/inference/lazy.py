"""Layers whose weight is fetched each time it is used, in forward and again in backward."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from typing import Any, Literal, NoReturn, Protocol, Self, SupportsIndex

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ..errors import ConfigError

AccessType = Literal["forward", "backward", "lookup"]

_TRANSPOSES = (torch.Tensor.T.__get__, torch.Tensor.t, torch.t)  # type: ignore[attr-defined]
_MATMULS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class WeightSource(Protocol):
    """Provides a matrix's values in bands, which are blocks of consecutive rows."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def iterate_bands(
        self, access_type: AccessType, rows: Sequence[int] | None = None
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield (first row index, band). A band is valid only until the next one is requested.

        Bands that contain none of the sorted indices in `rows` may be skipped.
        """

    def move_to(self, device: torch.device) -> None: ...


class SharedMatrix:
    """A source and the layers tied to it. On a write, they all get one ordinary parameter."""

    def __init__(self, source: WeightSource) -> None:
        self.source = source
        self.layers: list[Any] = []
        self.unpacked: nn.Parameter | None = None

    def iterate_bands(
        self, access_type: AccessType, rows: Sequence[int] | None = None
    ) -> Iterator[tuple[int, torch.Tensor]]:
        if self.unpacked is None:
            return self.source.iterate_bands(access_type, rows)
        return iter([(0, self.unpacked.data)])

    def unpack(self) -> nn.Parameter:
        if self.unpacked is None:
            # A weight that is created in inference mode could not be trained or changed later.
            with torch.inference_mode(False):
                self.unpacked = nn.Parameter(
                    self.layers[0].weight.materialize(), requires_grad=False
                )
            for layer in self.layers:
                del layer.weight
                layer.__class__ = type(layer).__base__
                layer.weight = self.unpacked
        return self.unpacked


class LazyWeight(torch.Tensor):
    """A frozen matrix with no storage. Reading it fetches its values, and writing unpacks it."""

    matrix: SharedMatrix
    is_transposed: bool

    def __new__(
        cls,
        matrix: SharedMatrix,
        dtype: torch.dtype,
        device: torch.device,
        is_transposed: bool = False,
    ) -> Self:
        shape = matrix.source.shape[:: -1 if is_transposed else 1]
        weight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.matrix = matrix
        weight.is_transposed = is_transposed
        return weight

    @property
    def source(self) -> WeightSource:
        return self.matrix.source

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({self.source.name}, {self.source.shape}, {self.dtype}, {self.device})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self.materialize().__reduce_ex__(protocol)

    def data_ptr(self) -> NoReturn:
        raise ConfigError(
            f"{self.source.name} is packed, so it has no storage. Use save_pretrained, "
            "or call copy.deepcopy on the model to get ordinary weights."
        )

    def untyped_storage(self) -> NoReturn:
        self.data_ptr()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return nn.Parameter(self.materialize(), requires_grad=False)

    def materialize(self) -> torch.Tensor:
        values = torch.empty(self.source.shape, dtype=self.dtype, device=self.device)
        for first_row, band in self.matrix.iterate_bands("forward"):
            values[first_row : first_row + len(band)] = band
        return values.T if self.is_transposed else values

    def get_writable_tensor(self) -> torch.Tensor:
        values = self.matrix.unpack().data
        return values.T if self.is_transposed else values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run matmuls and embedding lookups band by band, so that autograd saves no weight."""
        kwargs = kwargs or {}
        is_lazy = [isinstance(argument, cls) for argument in args]
        if func in _TRANSPOSES:
            return cls(args[0].matrix, args[0].dtype, args[0].device, not args[0].is_transposed)
        if func is functional.linear and is_lazy[:2] == [False, True]:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            return _apply_lazy_matmul(args[0], args[1].T, bias)
        if func in _MATMULS and is_lazy == [False, True] and not kwargs:
            return _apply_lazy_matmul(args[0], args[1], None)
        if func is torch.addmm and is_lazy == [False, False, True] and not kwargs:
            return _apply_lazy_matmul(args[1], args[2], args[0])
        is_lookup = func is functional.embedding and is_lazy[1:2] == [True]
        if is_lookup and not kwargs.get("max_norm") and not args[1].is_transposed:
            return _look_up_embeddings(args[0], args[1])
        if func == _SET_DATA:
            values = args[1].get_writable_tensor() if is_lazy[1] else args[1]
            return func(args[0].matrix.unpack() if is_lazy[0] else args[0], values)
        if func is torch.Tensor.__setitem__ and is_lazy[0]:
            return func(args[0].get_writable_tensor(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first: Any = args[0] if args else None
        if func._schema.is_mutable and isinstance(first, cls):
            func(first.get_writable_tensor(), *args[1:], **kwargs or {})
            return first
        # PyTorch refuses a view that is an inference tensor unless its base is one too.
        is_view = func.is_view and isinstance(first, cls)
        with torch.inference_mode(first.is_inference()) if is_view else nullcontext():
            if func is torch.ops.aten.detach.default:
                return cls(first.matrix, first.dtype, first.device, first.is_transposed)
            args, kwargs = tree_map_only(cls, cls.materialize, (args, kwargs or {}))
            return func(*args, **kwargs)


def _apply_lazy_matmul(
    inputs: torch.Tensor, weight: LazyWeight, bias: torch.Tensor | None
) -> torch.Tensor:
    """Return `inputs @ weight + bias`. Wrapping `weight` in a list hides it from autograd."""
    return _LazyMatmul.apply(inputs, bias, [weight])


class _LazyMatmul(torch.autograd.Function):
    """`inputs @ weight + bias`."""

    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, bias: torch.Tensor | None, wrapped_weight: list[LazyWeight]
    ) -> torch.Tensor:
        (ctx.weight,) = wrapped_weight
        ctx.bias_shape = None if bias is None else bias.shape
        # Detach: some adapters modify the output in place, which autograd forbids for a view
        # that a custom Function returns.
        return _multiply_by_bands(inputs, ctx.weight, bias, "forward", ctx.weight.dtype).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        input_gradient = bias_gradient = None
        if ctx.needs_input_grad[0]:
            input_gradient = _multiply_by_bands(
                gradient, ctx.weight.T, None, "backward", gradient.dtype
            )
        if ctx.needs_input_grad[1]:
            bias_gradient = gradient.sum_to_size(ctx.bias_shape)
        return input_gradient, bias_gradient, None


def _multiply_by_bands(
    inputs: torch.Tensor,
    weight: LazyWeight,
    bias: torch.Tensor | None,
    access_type: AccessType,
    dtype: torch.dtype,
) -> torch.Tensor:
    # Close the generator on error, or the traceback would keep it open with the source's lock.
    with closing(_cast_bands(weight, access_type, dtype)) as bands:
        if weight.is_transposed:
            return _concatenate_band_products(inputs, bands, bias, weight.source.shape[0])
        return _sum_band_products(inputs, bands, bias)


def _cast_bands(
    weight: LazyWeight, access_type: AccessType, dtype: torch.dtype
) -> Generator[tuple[slice, torch.Tensor], None, None]:
    for first_row, band in weight.matrix.iterate_bands(access_type):
        yield slice(first_row, first_row + len(band)), band.to(weight.dtype).to(dtype)


def _concatenate_band_products(
    inputs: torch.Tensor,
    bands: Iterator[tuple[slice, torch.Tensor]],
    bias: torch.Tensor | None,
    output_width: int,
) -> torch.Tensor:
    """Return `inputs @ weight.T + bias`. Each band produces a slice of the output columns."""
    outputs = None
    for rows, band in bands:
        band_output = functional.linear(inputs, band, None if bias is None else bias[rows])
        if len(band) == output_width:
            outputs = band_output
            continue
        if outputs is None:
            outputs = band_output.new_empty(*band_output.shape[:-1], output_width)
        outputs[..., rows] = band_output
    assert outputs is not None
    return outputs


def _sum_band_products(
    inputs: torch.Tensor, bands: Iterator[tuple[slice, torch.Tensor]], bias: torch.Tensor | None
) -> torch.Tensor:
    """Return `inputs @ weight + bias` as a sum of one term per band, accumulated in fp32."""
    total = None
    for rows, band in bands:
        band_inputs = inputs[..., rows]
        term = (
            band_inputs @ band
            if bias is None or total is not None
            else torch.addmm(bias, band_inputs, band)
        )
        total = term if total is None else total.float().add_(term)
    assert total is not None
    return total.to(term.dtype)


def _look_up_embeddings(indices: torch.Tensor, weight: LazyWeight) -> torch.Tensor:
    """Gather rows of `weight`. Copy `indices` to the host, to fetch only the bands in use."""
    row_count, width = weight.source.shape
    rows = sorted(set(indices.flatten().tolist()))
    if rows and not 0 <= rows[0] <= rows[-1] < row_count:
        raise IndexError(f"An index is out of range: {weight.source.name} has {row_count} rows.")
    outputs = torch.zeros((*indices.shape, width), dtype=weight.dtype, device=weight.device)
    for first_row, band in weight.matrix.iterate_bands("lookup", rows):
        band_indices = indices - first_row
        band_outputs = functional.embedding(band_indices.clamp(0, len(band) - 1), band).to(
            weight.dtype
        )
        outputs = torch.where(
            ((band_indices >= 0) & (band_indices < len(band)))[..., None], band_outputs, outputs
        )
    return outputs
