import contextlib
import copy
import gc
import random
import sys
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import vcllm_comm
from helpers import (
    all_equal,
    compute_batch_loss,
    compute_snr_db,
    create_hooked_model,
    create_mlp,
    flatten_gradients,
    flatten_tensors,
    parametrize_backend,
    parametrize_codec,
    random_tensor,
    run_command,
    simulate_nccl,
    train_steps,
    use_small_rounds,
)
from support.faults import corrupt_received_packet
from support.ranks import run_ranks
from vcllm_comm import ConfigError
from vcllm_comm.codec.encoder import Encoder
from vcllm_comm.exchange.rounds.shard_coder import ShardCoder
from vcllm_comm.network.channel import Channel

SMALL_BUCKETS = {"bucket_cap_mb": 0.03}


def train_against_reference(codec):
    reference_losses = train_steps(DistributedDataParallel(create_mlp()), range(40))
    model = DistributedDataParallel(create_mlp())
    state = vcllm_comm.HookState(model, vcllm_comm.Config(bits=2, codec=codec))
    model.register_comm_hook(state, vcllm_comm.hook)
    losses = train_steps(model, range(40))
    assert losses[-1] < 0.85 * losses[0]
    assert losses[-1] == pytest.approx(reference_losses[-1], rel=0.02)
    return flatten_tensors(model.parameters()), state.stats()


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize(("codec", "engine"), [("h264", "h264"), ("auto", "quant")])
def test_training_matches_uncompressed_ddp_with_fewer_bytes(codec, engine, world_size):
    weights, stats = zip(*run_ranks(train_against_reference, world_size, codec), strict=True)
    assert all_equal(weights)
    for rank_stats in stats:
        assert (rank_stats.steps, rank_stats.engine, rank_stats.exact_fallbacks) == (
            40,
            f"software {engine}",
            0,
        )
        assert rank_stats.bits_per_value == pytest.approx(2, rel=0.05)
        assert 0 < rank_stats.relative_error < 0.5 and rank_stats.carried_error > 0
        assert rank_stats.encode_seconds > 0 and (rank_stats.decode_seconds > 0) == (world_size > 1)
        assert rank_stats.bytes_sent <= rank_stats.uncompressed_bytes / 10
        assert rank_stats.as_dict()["bytes_sent"] == rank_stats.bytes_sent
    assert sum(rank_stats.bytes_sent for rank_stats in stats) == sum(
        rank_stats.bytes_received for rank_stats in stats
    )


def train_with_varied_buckets_and_timing(codec):
    def train_weights(ddp_options, *patches):
        with contextlib.ExitStack() as stack:
            for patch in (use_small_rounds(), *patches):
                stack.enter_context(patch)
            model, state = create_hooked_model(create_mlp(layers=6), ddp_options, codec=codec)
            train_steps(model, range(4))
        assert state.stats().compression_ratio > 8
        return flatten_tensors(model.parameters())

    generator = random.Random(dist.get_rank())

    def encode_with_delay(*args, encode=Encoder.encode):
        time.sleep(generator.random() / 50)
        return encode(*args)

    return [
        train_weights({}),
        train_weights(SMALL_BUCKETS),
        train_weights(SMALL_BUCKETS, mock.patch.object(Encoder, "encode", encode_with_delay)),
        train_weights(
            SMALL_BUCKETS, simulate_nccl(), mock.patch.object(Encoder, "encode", encode_with_delay)
        ),
        train_weights(SMALL_BUCKETS | {"gradient_as_bucket_view": True}),
        train_weights(SMALL_BUCKETS | {"static_graph": True}),
        train_weights(SMALL_BUCKETS | {"find_unused_parameters": True}),
    ]


@parametrize_codec
def test_weights_are_bitwise_independent_of_buckets_and_timing(codec):
    """This shows that residuals stay with their parameters when DDP rebuilds its buckets."""
    first, second = run_ranks(train_with_varied_buckets_and_timing, 2, codec)
    assert all_equal(first + second)


def check_overlap(codec, on_nccl):
    with use_small_rounds(), simulate_nccl(on_nccl):
        model, state = create_hooked_model(create_mlp(layers=24), SMALL_BUCKETS, codec=codec)
    train_steps(model, range(2))
    has_averaged = threading.Event()

    def record_average(*args, average=ShardCoder.decode_weighted_sum):
        average(*args)
        has_averaged.set()

    def wait_for_first_average(_):
        assert has_averaged.wait(30)

    # Backward computes the first layer's gradient last.
    model.module[0].weight.register_hook(wait_for_first_average)
    with mock.patch.object(ShardCoder, "decode_weighted_sum", record_average):
        train_steps(model, [2])
    return state.stats().steps


@pytest.mark.parametrize(("codec", "on_nccl"), [("h264", False), ("quant", False), ("quant", True)])
def test_rounds_overlap_with_backward(codec, on_nccl):
    assert run_ranks(check_overlap, 2, codec, on_nccl) == [3, 3]


def block_video_encoder():
    """The encoder waits for backward's last gradient, so a hook that blocked would time out."""
    with use_small_rounds():
        gloo_model, _ = create_hooked_model(create_mlp(layers=8), SMALL_BUCKETS, codec="h264")
        with simulate_nccl():
            model, state = create_hooked_model(create_mlp(layers=8), SMALL_BUCKETS, codec="h264")
    train_steps(gloo_model, range(3))
    train_steps(model, range(2))
    is_encoding, has_backward_finished = threading.Event(), threading.Event()
    calling_threads = set()

    def encode_after_backward(*args, encode=Encoder.encode):
        is_encoding.set()
        assert has_backward_finished.wait(30)
        return encode(*args)

    def release_encoder(_):
        assert is_encoding.wait(30)
        has_backward_finished.set()

    def record_calling_thread(*args, start=Channel.start_all_to_all, **options):
        calling_threads.add(threading.current_thread())
        return start(*args, **options)

    model.module[0].weight.register_hook(release_encoder)
    with (
        mock.patch.object(Encoder, "encode", encode_after_backward),
        mock.patch.object(Channel, "start_all_to_all", record_calling_thread),
    ):
        train_steps(model, [2])
    assert calling_threads == {threading.current_thread()}
    assert state.stats().exact_fallbacks == 0 and state.stats().compression_ratio > 8
    return [flatten_tensors(ddp_model.parameters()) for ddp_model in (gloo_model, model)]


def test_video_encoding_does_not_block_backward_on_nccl():
    first, second = run_ranks(block_video_encoder, 2)
    assert all_equal(first + second)


def record_transfers(codec):
    with simulate_nccl():
        model, state = create_hooked_model(create_mlp(width=192), codec=codec)
    state.prepare_step()
    sizes = []

    def record_size(group, received, sent, *args, start=dist.ProcessGroup.alltoall_base):
        sizes.append(sent.nbytes)
        return start(group, received, sent, *args)

    with mock.patch.object(dist.ProcessGroup, "alltoall_base", record_size):
        for step, scale in enumerate([1, 0, 1e6]):
            model.zero_grad()
            (scale * compute_batch_loss(model, step, width=192)).backward()
    return torch.tensor(sizes).view(3, -1)


@parametrize_codec
def test_packet_sizes_are_fixed_and_never_exchanged(codec):
    for sizes_by_step in run_ranks(record_transfers, 2, codec):
        assert all_equal(sizes_by_step)
        packet_bytes, status_bytes = sizes_by_step[0].tolist()
        assert packet_bytes == pytest.approx(3 * 193 * 192 * 2 / 8, abs=8) and status_bytes == 8
    for sizes_by_step in run_ranks(record_transfers, 3, codec):
        assert all_equal(sizes_by_step)
        reduce_scatter_bytes, all_gather_bytes, status_bytes = sizes_by_step[0].tolist()
        assert reduce_scatter_bytes + all_gather_bytes == pytest.approx(
            4 / 3 * 3 * 193 * 192 * 2 / 8, rel=0.1
        )
        assert min(reduce_scatter_bytes, all_gather_bytes) > 1000 and status_bytes == 16


class IrregularModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolution = nn.Conv2d(24, 24, 3, padding=1).to(memory_format=torch.channels_last)
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(96, 96) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.half_precision = nn.Linear(96, 96, dtype=torch.bfloat16)
        self.double_precision = nn.Linear(96, 96, dtype=torch.float64)
        self.scalar = nn.Parameter(torch.tensor(2.0))
        self.branches = nn.ModuleList(nn.Linear(96, 96) for _ in range(2))

    def forward(self, inputs):
        hidden = self.convolution(inputs.view(-1, 24, 2, 2)).flatten(1)
        hidden = self.tied(self.frozen(self.first(hidden))) * self.scalar
        hidden = self.double_precision(self.half_precision(hidden.bfloat16()).double()).float()
        return self.branches[dist.get_rank()](hidden)


def reduce_irregular_model(codec):
    options = {"find_unused_parameters": True}
    reference = DistributedDataParallel(IrregularModel(), **options)
    model, state = create_hooked_model(
        IrregularModel(), options, bits=4, codec=codec, exclude=["branches.1.*"]
    )
    for ddp_model in (reference, model):
        compute_batch_loss(ddp_model, 0).backward()
    for (name, actual), expected in zip(
        model.named_parameters(), reference.parameters(), strict=True
    ):
        if expected.grad is None:
            assert actual.grad is None
        elif actual.numel() < 32 or "double" in name or "branches.1" in name:
            torch.testing.assert_close(actual.grad, expected.grad)
        else:
            assert 12 < compute_snr_db(expected.grad, actual.grad) < 90, name
    assert state.stats().compression_ratio > 1.5
    return flatten_gradients(model)


@parametrize_codec
def test_tied_frozen_unused_excluded_and_mixed_parameters(codec):
    assert all_equal(run_ranks(reduce_irregular_model, 2, codec))


def train_with_start_step():
    reference = DistributedDataParallel(create_mlp())
    model, state = create_hooked_model(create_mlp(), start_step=2)
    for ddp_model in (reference, model):
        train_steps(ddp_model, range(2))
    assert torch.equal(flatten_tensors(model.parameters()), flatten_tensors(reference.parameters()))
    warmup_stats = state.stats()
    assert warmup_stats.compression_ratio == pytest.approx(1, abs=0.01)
    train_steps(model, [2])
    return (state.stats().bytes_sent - warmup_stats.bytes_sent) / warmup_stats.bytes_sent


def test_steps_before_start_step_are_uncompressed():
    assert max(run_ranks(train_with_start_step, 2)) < 0.06


def train_in_overlapping_subgroups():
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2])]
    results = []
    for group in groups:
        if dist.get_rank(group) >= 0:
            model, state = create_hooked_model(create_mlp(), {"process_group": group})
            train_steps(model, range(3))
            assert state.stats().compression_ratio > 5
            results.append(flatten_tensors(model.parameters()))
    return results


def test_subgroups():
    (first,), (second, third), (fourth,) = run_ranks(train_in_overlapping_subgroups, 3)
    assert torch.equal(first, second) and torch.equal(third, fourth)
    assert not torch.equal(first, third)


def check_invalid_setups():
    with pytest.raises(TypeError, match="Wrap it in DistributedDataParallel"):
        vcllm_comm.register(create_mlp())
    with pytest.raises(ConfigError, match="Did you mean 'bits'"):
        create_hooked_model(create_mlp(), **{"bit" if dist.get_rank() else "bits": 2})
    with pytest.raises(ConfigError, match="start_step differs"):
        create_hooked_model(create_mlp(), start_step=dist.get_rank())
    with pytest.raises(ConfigError, match=r"'head' matches no parameter.*'0.weight'"):
        create_hooked_model(create_mlp(), exclude=["head"])
    with pytest.raises(ConfigError, match="DDP sends no weights"):
        create_hooked_model(create_mlp(), weight_bits=3)
    with pytest.raises(vcllm_comm.EngineError):
        create_hooked_model(create_mlp(), backend="nvenc")

    model = DistributedDataParallel(create_mlp())
    other = DistributedDataParallel(copy.deepcopy(model.module))
    model.register_comm_hook(vcllm_comm.HookState(other), vcllm_comm.hook)
    with pytest.raises(ConfigError, match="made for another model"):
        model(random_tensor(2, 96)).sum().backward()


def test_invalid_setups_raise_on_every_rank():
    run_ranks(check_invalid_setups, 2)


def delete_model(on_nccl, should_fail):
    def list_plugin_threads():
        return [thread for thread in threading.enumerate() if thread.name.startswith("vcllm")]

    with simulate_nccl(on_nccl):
        model, state = create_hooked_model(create_mlp(), codec="h264")
    train_steps(model, range(2))
    if should_fail:
        with corrupt_received_packet(), pytest.raises(RuntimeError, match="damaged"):
            train_steps(model, [2])
    threads = list_plugin_threads()
    residuals_ref = weakref.ref(state._reducer.residuals)
    del model, state
    gc.collect()
    for thread in threads:
        thread.join(20)
    codec_thread_count = sum(thread.name != "vcllm-wait" for thread in threads)
    return codec_thread_count, len(list_plugin_threads()), residuals_ref() is None


@parametrize_backend
@pytest.mark.parametrize(
    "should_fail", [False, True], ids=["after successful steps", "after a failed step"]
)
def test_deleting_model_frees_threads_and_residuals(on_nccl, should_fail):
    assert run_ranks(delete_model, 2, on_nccl, should_fail) == [(1, 0, True)] * 2


EXIT_SCRIPT = """
import atexit, glob, pathlib

def count_gloo_threads():
    print(sum("gloo" in pathlib.Path(p).read_text() for p in glob.glob("/proc/self/task/*/comm")))

atexit.register(count_gloo_threads)  # Registered first, so it runs last.
import torch, torch.distributed as dist, vcllm_comm

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(96, 96))
count_gloo_threads()
vcllm_comm.register(model)
model(torch.randn(3, 96)).sum().backward()
count_gloo_threads()
"""


def test_connections_close_before_interpreter_shutdown():
    result = run_command(sys.executable, "-c", EXIT_SCRIPT)
    before, during, after = (int(line) for line in result.stdout.splitlines() if line.isdigit())
    assert result.returncode == 0
    assert after == before < during
