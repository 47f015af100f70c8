"""The number of sequential transfers in a step, by which the link's latency is multiplied."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import deepspeed_helpers as ds
import vcllm_comm
from fsdp_helpers import shard_model
from helpers import (
    compute_batch_loss,
    create_hooked_model,
    create_mlp,
    random_tensor,
    use_small_rounds,
)
from support.ranks import run_ranks
from vcllm_comm.exchange.operations import AllReduce
from vcllm_comm.network.channel import Channel
from vcllm_comm.network.transport import Transport


@contextmanager
def track_critical_path():
    """Measure the critical path: a transfer depends on all that were awaited before it started."""
    path = SimpleNamespace(length=0)

    def wrap_start(start):
        def start_and_record(*args, **options):
            wait = start(*args, **options)
            depth = path.length + 1

            def wait_and_record():
                path.length = max(path.length, depth)
                return wait()

            return wait_and_record

        return start_and_record

    with ExitStack() as stack:
        for owner, name in (
            (Channel, "start_all_to_all"),
            (Transport, "start_all_reduce"),
            (Transport, "start_all_gather"),
        ):
            stack.enter_context(mock.patch.object(owner, name, wrap_start(getattr(owner, name))))
        yield path


def measure_critical_path(step):
    step()
    with track_critical_path() as path:
        step()
    return path.length


def measure_under_ddp(layer_count):
    with use_small_rounds():
        model, state = create_hooked_model(create_mlp(layers=layer_count), codec="quant")
    rounds = state._reducer.plan_rounds(AllReduce(state._reducer.specs))
    return measure_critical_path(lambda: compute_batch_loss(model, 0).backward()), len(rounds)


@pytest.mark.parametrize("layer_count", [1, 12])
def test_ddp_overlaps_all_gather_with_the_next_reduce_scatter(layer_count):
    for path_length, round_count in run_ranks(measure_under_ddp, 3, layer_count):
        assert 3 <= path_length <= round_count + 2 and (round_count > 3) == (layer_count > 1)


def measure_all_reduce():
    return measure_critical_path(
        lambda: vcllm_comm.all_reduce(random_tensor(300, 300), codec="quant")
    )


def test_all_reduce_takes_four_transfers_or_three_on_two_machines():
    assert run_ranks(measure_all_reduce, 3) == [4, 4, 4] and run_ranks(measure_all_reduce, 2) == [
        3,
        3,
    ]


def measure_single_all_reduce():
    tensor = torch.randn(256, 256)
    return measure_critical_path(lambda: vcllm_comm.all_reduce(tensor))


def test_all_reduce_takes_one_transfer_each_for_validation_two_legs_and_the_status():
    assert run_ranks(measure_single_all_reduce, 3) == [4] * 3


def measure_under_fsdp():
    model = shard_model(create_mlp(layers=8))
    vcllm_comm.fsdp.register(model, codec="quant")
    return measure_critical_path(lambda: compute_batch_loss(model, 0).backward())


def test_fsdp_takes_one_transfer_per_module_and_one_for_the_status():
    assert run_ranks(measure_under_fsdp, 2) == [9, 9]


def measure_under_zero(stage):
    engine = ds.build_engine(
        ds.create_zero_config(stage, reduce_bucket_size=18_000), {"codec": "quant"}
    )
    reducer = engine.vcllm._reducer
    with mock.patch.object(reducer, "exchange", wraps=reducer.exchange) as exchange_spy:
        return measure_critical_path(
            lambda: ds.train_engine(engine, [0])
        ), exchange_spy.call_count // 2


def test_zero_takes_one_transfer_per_bucket_and_one_for_the_status():
    outcomes = ds.DeepSpeedResults({stage: (measure_under_zero, stage) for stage in (2, 3)})
    for path_length, bucket_count in (*outcomes[2], *outcomes[3]):
        assert bucket_count > 2 and path_length == bucket_count + 1
