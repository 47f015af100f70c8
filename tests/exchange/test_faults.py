"""A fault on one rank is recovered from or raised on all ranks, with no hang or silent failure."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import vcllm_comm
from helpers import (
    CPU,
    FixedGradientModel,
    all_equal,
    compute_snr_db,
    create_hooked_model,
    create_mlp,
    flatten_tensors,
    get_residuals,
    parametrize_backend,
    parametrize_codec,
    random_tensor,
    reduce_gradients,
    simulate_nccl,
    train_steps,
)
from support.faults import (
    corrupt_received_packet,
    fail_encoder,
    inject_on_rank,
    zero_decoder_output,
)
from support.ranks import run_ranks
from vcllm_comm import EngineError, ExchangeError, kernels
from vcllm_comm.codec.engines.video.software import SoftwareEngine
from vcllm_comm.exchange.rounds import step_record as record
from vcllm_comm.network import connect, control
from vcllm_comm.network.transport import Transport


def fail_video_encoder(dtype, on_nccl):
    with simulate_nccl(on_nccl):
        model, state = create_hooked_model(
            FixedGradientModel(*[(96, 96)] * 4).to(dtype), codec="h264"
        )
    faults = [
        fail_encoder("h264", EngineError("gone")),
        fail_encoder("h264", MemoryError),
        mock.patch.object(SoftwareEngine, "encode", side_effect=EngineError("gone")),
        mock.patch.object(SoftwareEngine, "encode", return_value=[b"not a picture"]),
    ]
    sent = received = 0
    step_bytes = set()
    with mock.patch.object(record, "logger") as logger:
        for step in range(len(faults) + 2):
            local_gradients = random_tensor(4, 96, 96, seed=2 * step + dist.get_rank()).to(dtype)
            start_bytes = state.stats().bytes_sent
            with inject_on_rank(1 if faults[step:] else None, faults[step % len(faults)]):
                received += flatten_tensors(reduce_gradients(model, *local_gradients))
            sent += flatten_tensors(local_gradients) / 2
            step_bytes.add(state.stats().bytes_sent - start_bytes)
            failed_steps = min(step + 1, len(faults))
            assert state.stats().exact_fallbacks == 2 * failed_steps * dist.get_rank()
    assert [call.args[1] for call in logger.warning.mock_calls] == [1, 2, 4, 8] * dist.get_rank()
    assert len(step_bytes) == 1 and state.stats().compression_ratio > 3.9 * dtype.itemsize
    residuals = get_residuals(state)
    return sent, received, flatten_tensors(residuals[name] for name in sorted(residuals))


@pytest.mark.parametrize(
    ("dtype", "on_nccl"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
)
def test_video_encoder_failure_falls_back_at_equal_size_and_is_counted(dtype, on_nccl):
    sent, received, residuals = zip(*run_ranks(fail_video_encoder, 2, dtype, on_nccl), strict=True)
    assert all_equal(received)
    assert compute_snr_db(sum(sent), received[0]) > 10
    assert compute_snr_db(sum(sent), received[0] + sum(residuals)) > (
        100 if dtype == torch.float32 else 45
    )


def fail_video_encoder_repeatedly(on_nccl):
    with simulate_nccl(on_nccl):
        model, state = create_hooked_model(create_mlp(), codec="h264")
    # One successful step resets the count of consecutive failures.
    for _ in range(2):
        train_steps(model, [0])
        with inject_on_rank(1, fail_encoder("h264", EngineError("gone"))):
            train_steps(model, range(9))
    previous_weights = flatten_tensors(model.parameters())
    for count in (10, 11):
        message = rf"\(rank 1: EngineError: .* {count} consecutive steps.*codec=\"quant\".*gone\)"
        with (
            inject_on_rank(1, fail_encoder("h264", EngineError("gone"))),
            pytest.raises(RuntimeError, match=message),
        ):
            train_steps(model, [9])
    assert torch.equal(flatten_tensors(model.parameters()), previous_weights)
    train_steps(model, [9])
    assert state.stats().compression_ratio > 8
    return flatten_tensors(model.parameters())


@parametrize_backend
def test_repeated_video_encoder_failure_raises_on_all_ranks(on_nccl):
    assert all_equal(run_ranks(fail_video_encoder_repeatedly, 2, on_nccl))


def assert_raises_on_all_ranks_and_recovers(codec, make_fault, message):
    tensor = random_tensor(300, 300)
    # Validate the codec first, since set-up would detect a fault that was present from the start.
    vcllm_comm.all_reduce(tensor.clone(), codec=codec)
    with inject_on_rank(1, make_fault()), pytest.raises(ExchangeError, match=message):
        vcllm_comm.all_reduce(tensor, codec=codec)
    assert torch.equal(tensor, random_tensor(300, 300))

    weights = []
    for on_nccl in (False, True):
        with simulate_nccl(on_nccl):
            model, state = create_hooked_model(create_mlp(), codec=codec)
        with inject_on_rank(1, make_fault()), pytest.raises(RuntimeError, match=message):
            train_steps(model, [0])
        assert torch.equal(
            flatten_tensors(model.parameters()), flatten_tensors(create_mlp().parameters())
        )
        assert state.stats().carried_error == 0
        losses = train_steps(model, range(20))
        assert losses[-1] < 0.95 * losses[0] and state.stats().compression_ratio > 8
        weights.append(flatten_tensors(model.parameters()))
    assert all_equal(weights)
    return weights[0]


def fail_quant_encoder():
    return assert_raises_on_all_ranks_and_recovers(
        "quant",
        lambda: fail_encoder("quant", EngineError("gone")),
        r"\(rank 1: EngineError: gone\)",
    )


def test_a_failed_quant_encoder_is_an_error_on_every_rank():
    assert all_equal(run_ranks(fail_quant_encoder, 3))


def receive_corrupt_packet(codec, intact_count):
    message = r"rank 1: PacketError: From rank 0: .*checksum"
    return assert_raises_on_all_ranks_and_recovers(
        codec, lambda: corrupt_received_packet(intact_count), message
    )


@parametrize_codec
@pytest.mark.parametrize("intact_count", [0, 1], ids=["reduce-scatter", "all-gather"])
def test_corrupt_packet_changes_no_weights(codec, intact_count):
    assert all_equal(run_ranks(receive_corrupt_packet, 3, codec, intact_count))


def decode_incorrectly(codec):
    message = r"\(rank 1: PacketError: From rank 0: .*decodes to other values"
    return assert_raises_on_all_ranks_and_recovers(
        codec, lambda: zero_decoder_output(codec), message
    )


@parametrize_codec
def test_silent_decoder_error_is_detected(codec):
    assert all_equal(run_ranks(decode_incorrectly, 2, codec))


def run_out_of_memory(codec):
    model, state = create_hooked_model(create_mlp(), codec=codec)
    passes = kernels.get_kernels(CPU)
    for patch_target in (
        (passes, "analyse_tiles"),
        (passes, "reconstruct_tiles"),
        (record, "fetch_arrays"),
    ):
        broken = mock.patch.object(*patch_target, side_effect=MemoryError("out of memory"))
        message = r"\(rank 1: MemoryError: out of memory\)"
        with inject_on_rank(1, broken), pytest.raises(RuntimeError, match=message):
            train_steps(model, [0])
    train_steps(model, [0])
    assert state.stats().compression_ratio > 8
    return flatten_tensors(model.parameters())


@parametrize_codec
def test_any_other_error_is_raised_on_all_with_its_cause(codec):
    assert all_equal(run_ranks(run_out_of_memory, 2, codec, timeout_seconds=30))


def fail_to_start_transfer(codec):
    model, _ = create_hooked_model(create_mlp(), codec=codec)
    broken = mock.patch.object(
        Transport, "start_all_to_all", side_effect=MemoryError("out of memory")
    )
    with inject_on_rank(1, broken), pytest.raises(RuntimeError) as raised:
        train_steps(model, [0])
    # Rank 1 is still running, and yet the other ranks did not wait for the timeout.
    dist.barrier()
    return str(raised.value)


@parametrize_codec
def test_failed_transfer_start_unblocks_the_other_ranks(codec):
    first, second, third = run_ranks(fail_to_start_transfer, 3, codec)
    assert "MemoryError: out of memory" in second
    assert all("lost touch" in text and "Timed out" not in text for text in (first, third))


def receive_huge_message_size():
    transport = connect.create_transport(None, CPU)
    with (
        mock.patch.object(control, "all_gather_int", return_value=[1 << 50, 5]),
        pytest.raises(ExchangeError, match="Rank 0 announced 1,125,899,906,842,624 bytes"),
    ):
        control.all_gather_bytes(transport, b"cause", max_bytes=1 << 20)


def test_corrupt_message_size_allocates_nothing():
    run_ranks(receive_huge_message_size, 2)


def fail_one_rank(failure_mode, codec, on_nccl):
    with simulate_nccl(on_nccl):
        model, _ = create_hooked_model(create_mlp(), codec=codec)
    train_steps(model, range(2))
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(12 if failure_mode == "stuck" else 0)
        os._exit(0)
    expected_peer = "another rank" if on_nccl else "rank 1"
    with pytest.raises(RuntimeError, match=f"lost touch with {expected_peer}") as raised:
        train_steps(model, [2])
    return str(raised.value)


@parametrize_codec
@parametrize_backend
def test_dead_rank_raises_before_the_timeout(codec, on_nccl):
    first, _, third = run_ranks(fail_one_rank, 3, "dead", codec, on_nccl)
    assert "Timed out" not in first + third


@parametrize_codec
def test_hung_rank_is_reported_after_the_group_timeout(codec):
    first, _, third = run_ranks(fail_one_rank, 3, "stuck", codec, False, timeout_seconds=8)
    # The first rank to time out aborts its connections, which may unblock the other just before its
    # timeout.
    assert "Timed out" in first + third


def resume_on_one_rank_only(codec):
    trained, trained_state = create_hooked_model(create_mlp(), start_step=2, codec=codec)
    model, state = create_hooked_model(create_mlp(), start_step=2, codec=codec)
    train_steps(trained, range(5))
    if dist.get_rank():
        state.load_state_dict(trained_state.state_dict())
    train_steps(model, [5])
    return state.step, state.stats().compressed_steps


@parametrize_codec
def test_rank_that_loads_no_state_adopts_the_other_ranks_step(codec):
    assert run_ranks(resume_on_one_rank_only, 2, codec) == [(6, 1)] * 2
