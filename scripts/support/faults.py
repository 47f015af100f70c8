"""Faults to inject on one rank, for the soak script and the tests. Each is a context manager."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from vcllm_comm import EngineError
from vcllm_comm.codec.engines.base import LevelCodec
from vcllm_comm.codec.engines.select import select_codec
from vcllm_comm.kernels.batch import EncodedTiles
from vcllm_comm.network.transport import Transport

Fault = AbstractContextManager[Any]

_CORRUPTED_BYTE = 20


def inject_on_rank(rank: int, fault: Fault) -> Fault:
    return fault if dist.get_rank() == rank else nullcontext()


def fail_encoder(codec: str, error: Exception | type[Exception] = EngineError) -> Fault:
    return mock.patch.object(_get_shared_codec(codec), "encode", side_effect=error)


def delay_encoder(codec: str, seconds: float) -> Fault:
    encode = _get_shared_codec(codec).encode

    def encode_slowly(*args: Any) -> None:
        time.sleep(seconds)
        encode(*args)

    return mock.patch.object(_get_shared_codec(codec), "encode", encode_slowly)


def zero_decoder_output(codec: str) -> Fault:
    """Make the decoder read every valid packet as zeros."""
    decode = _get_shared_codec(codec).decode

    def decode_as_zeros(*args: Any) -> tuple[EncodedTiles, torch.Tensor]:
        decoded, checksum_errors = decode(*args)
        decoded.symbols.zero_()
        return decoded, checksum_errors

    return mock.patch.object(_get_shared_codec(codec), "decode", decode_as_zeros)


def corrupt_received_packet(intact_count: int = 0) -> Fault:
    """Flip one bit in the first packet received after `intact_count` intact packet exchanges."""
    start = Transport.start_all_to_all
    countdown = iter(range(intact_count, -1, -1))

    def start_corrupting(*args: Any, **options: Any) -> Callable[[], torch.Tensor]:
        wait = start(*args, **options)

        def wait_and_corrupt() -> torch.Tensor:
            received = wait()
            received[_CORRUPTED_BYTE : _CORRUPTED_BYTE + 1] ^= 1
            return received

        is_uncompressed = "among" in options
        return wait_and_corrupt if not is_uncompressed and next(countdown, None) == 0 else wait

    return mock.patch.object(Transport, "start_all_to_all", start_corrupting)


def _get_shared_codec(codec: str) -> LevelCodec:
    """Return the codec instance that all of this process's CPU tensors share."""
    return select_codec("auto", codec, torch.device("cpu"), bits=None)
