"""`broadcast`: sends one rank's model to the other ranks, compressed."""

import zlib
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..codec.heuristics import is_table_like
from ..codec.tensor import decompress, open_encoder
from ..compat.modules import strip_compile_prefix
from ..config import Config
from ..errors import ConfigError, ExchangeError
from ..exchange.plan import TensorSpec
from ..kernels.transfers import to_memoryview
from ..methods.base import get_state
from ..network import connect, control
from ..network.reports import gather_reports
from ..network.validation import (
    compute_digest,
    validate_on_all_ranks,
)
from ..parameters import check_patterns, require_module
from .selection import compress_weight, should_compress


def broadcast(
    model: nn.Module,
    src: int = 0,
    group: dist.ProcessGroup | None = None,
    bits: float = 4.0,
    *,
    exclude: Sequence[str] = (),
    identical: bool | None = None,
    codec: str = "auto",
    backend: str = "auto",
) -> int:
    """Fill every other rank's `model` from that of global rank `src`. Return the bytes sent.

    Args:
        model: A module with the same tensor names, shapes and dtypes on every rank.
        src: The global rank that has the weights.
        group: The process group. By default, all ranks.
        bits: Bits per matrix value, from 0.5 to 8.
        exclude: Shell-style patterns for the names of tensors that stay uncompressed.
        identical: Whether the source also loads the decoded weights. By default it does so if
            the model is wrapped in DDP or registered, since replicas that train must be equal.
        codec: As in `Config`.
        backend: As in `Config`.
    """
    tensors, parameter_names = _collect_tensors(model)
    device = next(iter(tensors.values()), torch.empty(0)).device
    transport = connect.create_transport(group, _select_transport_device(device, group))
    with validate_on_all_ranks(transport) as shared_settings:
        config = Config(bits=bits, exclude=exclude, codec=codec, backend=backend)
        _validate_model(model, tensors, config)
        if identical is None:
            identical = _is_replica(model)
        if src not in transport.global_ranks:
            raise ConfigError(f"Rank {src!r} is not one of the group's: {transport.global_ranks}.")
        root = transport.global_ranks.index(src)
        if transport.rank == root:
            open_encoder(config, device)
        specs = [TensorSpec.from_tensor(name, tensor) for name, tensor in tensors.items()]
        shared_settings.update(
            src=src, bits=config.bits, exclude=config.exclude, identical=bool(identical)
        )
        shared_settings["the digest of names, shapes and dtypes"] = compute_digest(repr(specs))
    # Buffers hold masks, statistics and tables, which must not be approximate.
    compressed_names = {
        spec.name
        for spec in specs
        if should_compress(spec.name, spec.shape, spec.dtype, config.exclude)
    }
    compressed_names &= parameter_names

    def encode_payload(name: str) -> bytes:
        if name in compressed_names and not is_table_like(tensors[name]):
            return compress_weight(tensors[name], config)
        return bytes(to_memoryview(tensors[name]))

    def load_payload(name: str, data: bytes) -> None:
        target = tensors[name]
        if len(data) < target.nbytes:
            target.copy_(decompress(data, device=target.device, max_values=target.numel()))
        elif data:
            target.copy_(torch.frombuffer(bytearray(data), dtype=target.dtype).view(target.shape))

    received, encoding_error = {}, None
    for name, tensor in tensors.items():
        data = b""
        if transport.rank == root and not encoding_error:
            try:
                data = encode_payload(name)
            except Exception as error:  # Raise it after the loop, or the other ranks would hang.
                encoding_error = ExchangeError(f"{name}: {type(error).__name__}: {error}")
        max_bytes = 8 * tensor.nbytes + (1 << 20)
        received[name] = control.broadcast_bytes(transport, data, root, max_bytes)
    with gather_reports(transport, _create_transfer_error) as reports:
        if encoding_error:
            raise encoding_error
        reports.local["checksum"] = compute_digest([*map(zlib.crc32, received.values())])
    if len({report["checksum"] for report in reports.all}) > 1:
        raise _create_transfer_error("data was corrupted in transit")

    with gather_reports(transport, _create_overwrite_error):
        if identical or transport.rank != root:
            for name, data in received.items():
                load_payload(name, data)
    return sum(map(len, received.values()))


def _is_replica(model: nn.Module) -> bool:
    return any(
        isinstance(module, DistributedDataParallel) or get_state(module)
        for module in model.modules()
    )


def _select_transport_device(device: torch.device, group: dist.ProcessGroup | None) -> torch.device:
    """Return a device that the backend supports. It may differ from the model's `device`."""
    is_member = dist.is_initialized() and dist.get_rank(group) >= 0
    if not is_member or "cpu:" in dist.get_backend_config(group):
        return torch.device("cpu")
    return device if device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


def _collect_tensors(model: nn.Module) -> tuple[dict[str, torch.Tensor], set[str]]:
    """Return the parameters and buffers by name, tied ones once, and the parameter names."""
    if not isinstance(model, nn.Module):
        return {}, set()  # `_validate_model` raises later, on all ranks.
    parameters, buffers = (
        {strip_compile_prefix(name): tensor.detach() for name, tensor in named_tensors}
        for named_tensors in (model.named_parameters(), model.named_buffers())
    )
    return parameters | buffers, set(parameters)


def _validate_model(model: nn.Module, tensors: Mapping[str, torch.Tensor], config: Config) -> None:
    require_module(model)
    check_patterns(config.exclude, list(tensors))
    for name, tensor in tensors.items():
        if type(tensor) is not torch.Tensor or tensor.is_meta or tensor.layout != torch.strided:
            raise ConfigError(
                f"{name} is sharded, sparse or on the meta device. "
                "Broadcast an unsharded, dense model; call to_empty() to allocate a meta model."
            )


def _create_transfer_error(causes: str) -> ExchangeError:
    return ExchangeError(f"The broadcast failed, and no model has changed ({causes}).")


def _create_overwrite_error(causes: str) -> ExchangeError:
    return ExchangeError(f"The broadcast left a model partly overwritten ({causes})")
