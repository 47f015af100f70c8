"""Runs checks in Triton's interpreter. It is a script, since that mode is set per process."""

from support import interpreter  # isort: skip

import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch

import triton_parity as parity
from helpers import (
    CPU,
    all_equal,
    compute_batch_loss,
    compute_snr_db,
    create_hooked_model,
    create_mlp,
    flatten_tensors,
    random_tensor,
)
from support.ranks import run_ranks
from vcllm_comm.codec import encoder, tiling
from vcllm_comm.codec.engines import select
from vcllm_comm.exchange import reducer

INTERPRETER = parity.Backend(CPU, interpreter.use_interpreted_kernels)
# The interpreter takes milliseconds for each symbol of a lane, so most checks have tiny tiles.
ROW_COUNT, WIDTH, BITS = 18, 24, 6


def check_tiny_tiles():
    tensors = parity.create_edge_case_tensors(ROW_COUNT, WIDTH)
    packets = parity.PacketBatch([tensors[:2], tensors[2:]], BITS)
    parity.check_encoding(INTERPRETER, packets, parity.create_residuals(packets), tolerance_db=1.5)
    parity.check_residual_flush(INTERPRETER, packets)
    for noise_mode, scale in ((encoder.EVEN, 1e-30), (encoder.CENTRED, 1e30)):
        packets = parity.PacketBatch(
            [[(tensor + 3) * scale for tensor in tensors[:2]]], BITS, noise_mode
        )
        parity.check_encoding(INTERPRETER, packets, tolerance_db=1.5)
    for backend in (parity.REFERENCE, INTERPRETER):
        parity.check_stale_residuals(backend, ROW_COUNT, WIDTH, BITS)
        parity.check_residual_clipping(backend, ROW_COUNT, WIDTH, BITS)
        parity.check_nibbles(backend)
        parity.check_spans(backend)
    parity.check_gradient_scan(INTERPRETER)
    parity.check_line_flags(INTERPRETER)
    parity.check_steep_spectra(INTERPRETER)


def check_large_tiles():
    """Uses a full-size tile and one of each strip length, some with levels that exceed int8."""
    shapes = (1024, 1024), (136, 264), (72, 1544), (16, 4096), (200, 56)
    tensors = [parity.create_structured_tensor(*shape, seed) for seed, shape in enumerate(shapes)]
    tensors[1][::3], tensors[1][:, 1::4] = 0, 0
    tensors[2][5, 7] = 1e3
    backend = parity.Backend(
        CPU, partial(interpreter.use_interpreted_kernels, lanes_per_program=512)
    )
    packets = parity.PacketBatch(
        [[tensor.bfloat16() for tensor in group] for group in (tensors[:1], tensors[1:])], 2
    )
    data = parity.check_encoding(
        backend, packets, parity.create_residuals(packets), tolerance_db=0.1
    )
    assert data[: 2**18].nonzero().max() > 0.98 * 2**18


def check_several_senders():
    """Uses fp16 tiles of odd sizes, whose lanes span several programs."""
    tensors = [
        *parity.create_edge_case_tensors(67, 131),
        random_tensor(70, 33).sign() * 2 ** random_tensor(70, 33, seed=1).mul(3),
    ]
    backend = parity.Backend(
        CPU, partial(interpreter.use_interpreted_kernels, lanes_per_program=64)
    )
    parity.check_thinning(backend)
    parity.check_decoding(
        backend, parity.PacketBatch([[tensor.half() for tensor in tensors]], 8), sender_count=3
    )


def train_one_step():
    """Rank 0 runs the Triton kernels, and rank 1 the Numba ones."""
    updates = []
    is_interpreted = torch.distributed.get_rank() == 0
    with (
        interpreter.use_interpreted_kernels() if is_interpreted else nullcontext(),
        mock.patch.object(tiling, "MIN_COMPRESSED_VALUES", WIDTH**2),
        mock.patch.object(select, "check_round_trip"),
        mock.patch.object(reducer, "compile_passes"),
    ):
        for start_step in (1, 0):
            model, state = create_hooked_model(
                create_mlp(WIDTH, 2), bits=BITS, codec="quant", start_step=start_step
            )
            before = flatten_tensors(model.parameters())
            compute_batch_loss(model, 0, WIDTH).backward()
            torch.optim.SGD(model.parameters(), 1.0).step()
            updates.append(flatten_tensors(model.parameters()) - before)
        stats = state.stats()
    assert (
        25 < compute_snr_db(*updates) < 60
        and stats.compression_ratio > 3
        and stats.carried_error > 0
    )
    return updates[1]


def check_training():
    assert all_equal(run_ranks(train_one_step, 2))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        globals()[name]()
    print("passed")
