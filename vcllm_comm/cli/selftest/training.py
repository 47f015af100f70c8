"""Trains a small network on two local ranks, with and without compression, and compares them."""

import os
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...registration import register
from .results import FAILED, PASSED, CheckResult

_RANK_COUNT = 2
_STEP_COUNT = 60
_WIDTH = 256
_BATCH_SIZE = 128
_MAX_LOSS_GAP = 0.05
_MIN_COMPRESSION_RATIO = 12.0
# The timeout is long enough for one rank to wait while the other compiles kernels.
_TIMEOUT = timedelta(seconds=180)


def check_training(device: torch.device) -> Iterator[CheckResult]:
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(_run_rank, (device, Path(directory)), _RANK_COUNT)
        yield from (
            CheckResult(*row) for row in torch.load(Path(directory) / "results", weights_only=True)
        )


def allow_nccl_on_shared_gpu(rank: int) -> None:
    """Give each rank a separate NCCL host ID, since NCCL rejects two local ranks on one GPU."""
    os.environ.update(
        NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket"
    )


def _run_rank(rank: int, device: torch.device, directory: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    backends = ["gloo"]
    if device.type == "cuda":
        device = torch.device("cuda", (device.index + rank) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        backends.append("nccl")
        if torch.cuda.device_count() < _RANK_COUNT:
            allow_nccl_on_shared_gpu(rank)
    dist.init_process_group("gloo", (directory / "store").as_uri(), _TIMEOUT, _RANK_COUNT, rank)
    results = [_compare_training(backend, device) for backend in backends]
    if rank == 0:
        torch.save([tuple(result) for result in results], directory / "results")
    dist.barrier()
    # The results are saved, so skip communicator teardown, which may hang or abort.
    os._exit(0)


def _compare_training(backend: str, device: torch.device) -> CheckResult:
    device_id = device if backend == "nccl" else None
    group = dist.new_group(backend=backend, timeout=_TIMEOUT, device_id=device_id)
    uncompressed_model, compressed_model = (
        DistributedDataParallel(_create_network(device), process_group=group) for _ in range(2)
    )
    state = register(compressed_model)
    initial_loss, uncompressed_loss = _train_model(uncompressed_model, device)
    _, loss = _train_model(compressed_model, device)
    weights = torch.cat(
        [parameter.detach().view(-1) for parameter in compressed_model.parameters()]
    ).cpu()
    remote_weights = weights.clone()
    dist.broadcast(remote_weights, _RANK_COUNT - 1)
    stats = state.stats()
    is_identical = torch.equal(weights, remote_weights)
    has_converged = loss < min(initial_loss / 2, uncompressed_loss * (1 + _MAX_LOSS_GAP))
    is_compressed = stats.compression_ratio > _MIN_COMPRESSION_RATIO and not stats.exact_fallbacks
    return CheckResult(
        f"{stats.engine} over {backend}",
        PASSED if has_converged and is_compressed and is_identical else FAILED,
        f"loss {initial_loss:.3f} to {loss:.4f}, against {uncompressed_loss:.4f} uncompressed; "
        f"{stats.compression_ratio:.1f}x fewer bytes; "
        f"replicas {'equal' if is_identical else 'differ'}; "
        f"{stats.exact_fallbacks} encoder failures",
    )


def _create_network(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)]
    return nn.Sequential(*layers).to(device)


def _train_model(model: nn.Module, device: torch.device) -> tuple[float, float]:
    """Train the model, and return its first and last losses."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    losses = []
    for _ in range(_STEP_COUNT):
        inputs = torch.randn(_BATCH_SIZE, _WIDTH, generator=generator).to(device)
        optimizer.zero_grad()
        losses.append((model(inputs) - inputs.roll(1, 1).tanh()).square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses[0].item(), losses[-1].item()
