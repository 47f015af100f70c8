"""Hierarchical reduction: uncompressed inside a machine, and compressed between machines."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import deepspeed_helpers as ds
import vcllm_comm
from fsdp_helpers import gather_and_flatten
from helpers import (
    CODECS,
    ROOT,
    FixedGradientModel,
    all_equal,
    compute_snr_db,
    create_hooked_model,
    flatten_tensors,
    get_residuals,
    parametrize_codec,
    random_tensor,
    reduce_gradients,
    simulate_nccl,
    skip_or_fail_in_ci,
)
from support import network, releases
from support.faults import corrupt_received_packet, inject_on_rank
from support.ranks import run_ranks
from vcllm_comm import cli
from vcllm_comm.cli import bench
from vcllm_comm.cli.advice import Timing, recommend_config

SHAPES = [(128, 128)] * 8


def assign_machines(machines):
    os.environ["GROUP_RANK"] = machines[dist.get_rank()]


def sum_steps(machines, codec, on_nccl):
    """The first steps run with one rank per machine, and leave a residual on every tile."""
    sent = received = 0
    saved = None
    for names in ("abcde", machines):
        assign_machines(names)
        with simulate_nccl(on_nccl):
            model, state = create_hooked_model(FixedGradientModel(*SHAPES), codec=codec)
        if saved:
            state.load_state_dict(saved)
        for step in range(3):
            local_gradients = random_tensor(
                8, 128, 128, seed=10 * step + dist.get_rank() + 100 * bool(saved)
            )
            sent += local_gradients.flatten() / len(machines)
            received += flatten_tensors(reduce_gradients(model, *local_gradients))
        saved = state.state_dict()
    residuals = get_residuals(state)
    stats = state.stats()
    assert stats.compression_ratio > 12 and stats.exact_fallbacks == 0
    assert (stats.local_bytes_sent > 0) == (machines.count(machines[dist.get_rank()]) > 1)
    return sent, received, flatten_tensors(residuals[name] for name in sorted(residuals))


@pytest.mark.parametrize(
    ("machines", "codec", "on_nccl"),
    [
        ("aabb", "quant", False),
        ("abab", "h264", False),
        ("aaab", "quant", False),
        ("aaab", "h264", True),
        ("aabbc", "quant", True),
        ("aaabb", "quant", True),
    ],
)
def test_any_topology_gives_equal_means_and_conserves_gradients(machines, codec, on_nccl):
    results = run_ranks(sum_steps, len(machines), machines, codec, on_nccl)
    sent, received, residuals = zip(*results, strict=True)
    assert all_equal(received)
    assert 8 < compute_snr_db(sum(sent), received[0]) < 30
    assert compute_snr_db(sum(sent), received[0] + sum(residuals)) > 100
    # Each machine encodes each value once.
    encodings_per_value = sum(residual.count_nonzero().item() for residual in residuals) / len(
        residuals[0]
    )
    assert encodings_per_value == pytest.approx(len(set(machines)), rel=0.01)


def check_traffic_by_communicator(codec, framework):
    def create_model():
        if framework == "DDP":
            return create_hooked_model(FixedGradientModel(*SHAPES), codec=codec)
        model = fully_shard(FixedGradientModel(*SHAPES))
        return model, vcllm_comm.register(model, codec=codec)

    assign_machines("aabb")
    gloo_model, _ = create_model()
    with simulate_nccl():
        model, state = create_model()
    state.prepare_step()
    channel, local_channel = state.transport.channel, state.transport.local_channel
    start_stats = state.stats()
    local_gradients = random_tensor(8, 128, 128, seed=dist.get_rank())
    local_peer = dist.get_rank() ^ 1
    with (
        mock.patch.object(channel, "group", wraps=channel.group) as job_group,
        mock.patch.object(local_channel, "group", wraps=local_channel.group) as local_group,
    ):
        means = gather_and_flatten(reduce_gradients(model, *local_gradients))
    assert torch.equal(means, gather_and_flatten(reduce_gradients(gloo_model, *local_gradients)))

    # Only a few integers, such as the step status, reach a local peer through the user's group.
    assert sum(call.args[3][local_peer] for call in job_group.alltoall_base.mock_calls) <= 16
    expected_collectives = (
        {"reduce_scatter_single", "all_gather_single"}
        if framework == "DDP"
        else {"reduce_scatter_single"}
    )
    assert {name for name, *_ in local_group.mock_calls} == expected_collectives
    local_bytes = state.stats().local_bytes_sent - start_stats.local_bytes_sent
    assert framework != "DDP" or local_bytes == local_gradients.nbytes + 8
    assert state.stats().compression_ratio > 12


@pytest.mark.parametrize(
    ("codec", "framework"), [("h264", "DDP"), ("quant", "DDP"), ("quant", "FSDP2")]
)
def test_intra_machine_traffic_uses_nccl_collectives_on_a_separate_communicator(codec, framework):
    run_ranks(check_traffic_by_communicator, 4, codec, framework)


def receive_corrupt_packet(codec):
    assign_machines("aabb")
    tensor = random_tensor(300, 300)
    with (
        inject_on_rank(3, corrupt_received_packet(0)),
        pytest.raises(vcllm_comm.ExchangeError, match="rank 3"),
    ):
        vcllm_comm.all_reduce(tensor, codec=codec)
    return vcllm_comm.all_reduce(tensor, codec=codec)


@parametrize_codec
def test_a_delegates_fault_is_raised_on_all(codec):
    results = run_ranks(receive_corrupt_packet, 4, codec)
    assert all_equal(results) and compute_snr_db(random_tensor(300, 300), results[0]) > 18


def train_under_zero():
    def train_engine(settings):
        engine = ds.build_engine(ds.create_zero_config(2), settings)
        initial_weights = ds.gather_weights(engine)
        ds.train_engine(engine, range(4))
        return engine, ds.gather_weights(engine) - initial_weights

    assign_machines("aabb")
    releases.load_release()
    weights = []
    _, expected_delta = train_engine(None)
    for codec in CODECS:
        engine, weight_delta = train_engine({"bits": 4, "weight_bits": 4, "codec": codec})
        stats = engine.vcllm.stats()
        assert (
            compute_snr_db(expected_delta, weight_delta) > 15
            and stats.compression_ratio > 5
            and stats.local_bytes_sent
        )
        weights.append(ds.gather_weights(engine))
    return flatten_tensors(weights)


def test_zero_reduces_hierarchically():
    assert all_equal(run_ranks(train_under_zero, 4))


def launch_two_nodes(ranks_per_node, megabits, command):
    """Return the first node's output, and the bytes sent on the last node's link."""
    machines = network.connect_machines(2, megabits)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2"]
    launcher += ["--nproc-per-node", str(ranks_per_node), "--master-addr", machines[0].address]
    nodes = []
    for machine in machines:
        machine.enter_namespace()
        del os.environ["GROUP_RANK"]  # torchrun sets this.
        os.environ["PYTHONPATH"] = str(ROOT / "scripts")
        argv = [*launcher, "--node-rank", str(machine.index), *command]
        nodes.append(subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT))
    outputs = [node.communicate(timeout=300)[0].decode() for node in nodes]
    assert not any(node.returncode for node in nodes), outputs
    return outputs[0], network.read_sent_bytes(network.INTERFACE)


def test_two_torchrun_nodes_send_one_compressed_copy_each(network_namespace):
    script = str(ROOT / "tests/two_nodes.py")
    ((output, sent),) = run_ranks(launch_two_nodes, 1, 2, None, [script], isolated=True)
    results = json.loads(output[output.index("{") : output.index("}") + 1])
    assert results["identical"] and results["last_loss"] < 0.95 * results["first_loss"]
    # A flat reduction over four ranks would put two copies on each machine's link.
    assert 1.9 < 8 * sent / results["values"] < 2.8


def test_bench_measures_a_slow_link_and_advises(network_namespace, tmp_path):
    command = ["-m", "vcllm_comm", "bench", "--parameters", "1e6", "--json", tmp_path / "out"]
    ((output, _),) = run_ranks(launch_two_nodes, 1, 1, 40, command, isolated=True)
    results = json.loads((tmp_path / "out").read_text())
    assert 0 < results["megabits"] < 60 and f"takes {results['round_trip_ms']:,.1f} ms" in output
    assert [timing["name"] for timing in results["timings"]][2:] == [
        "software h264",
        "software quant",
    ]
    assert recommend_config([Timing(**timing) for timing in results["timings"]], None)[0] in output


@pytest.mark.parametrize(
    ("quant_seconds", "step_seconds", "advice", "config"),
    [
        (1, None, "Turn vcllm-comm on", {"codec": "quant"}),
        (1, 50, "Turn vcllm-comm on", {"codec": "quant", "adaptive": True}),
        (1, 0.5, "about 0.5 s, against 1.5 s", {"codec": "quant", "local_steps": 10}),
        (9, 0.5, "about 0.9 s, against 2.5 s", {"codec": "quant", "local_steps": 10}),
        (3, None, "send fp16", None),
        (9, None, "Leave vcllm-comm off. ", None),
    ],
)
def test_bench_advice(quant_seconds, step_seconds, advice, config):
    timings = [Timing("fp32", 4), Timing("fp16", 2), Timing("video", 10, {"codec": "h264"})]
    text, advised_config = recommend_config(
        [*timings, Timing("quant", quant_seconds, {"codec": "quant"})], step_seconds
    )
    assert advice in text and advised_config == config


def test_bench_does_not_advise_local_steps_that_latency_would_stall():
    timings = [Timing("fp32", 4), Timing("fp16", 2), Timing("quant", 1, {"codec": "quant"})]
    assert "local_steps" in recommend_config(timings, 0.1, round_trip_seconds=0.1)[1]
    assert "local_steps" not in recommend_config(timings, 0.1, round_trip_seconds=0.65)[1]


def time_a_round_trip():
    return bench._time_round_trip(bench._Cluster(torch.device("cpu"), None))


def test_bench_measures_latency(network_namespace):
    if not os.access("/dev/net/tun", os.W_OK):
        skip_or_fail_in_ci("needs /dev/net/tun")
    delayed_network = network.Network((1, 1), round_trip_ms=40)
    assert run_ranks(time_a_round_trip, 2, network=delayed_network)[0] > 0.036


def test_bench_estimates_a_cluster_described_by_flags(tmp_path):
    def run_bench(machines, megabits):
        link = ["--machines", machines, "--megabits", megabits, "--json", tmp_path / "out"]
        cli.main([*map(str, ["bench", "--parameters", 1e8, "--step-seconds", 2, *link])])
        return json.loads((tmp_path / "out").read_text())

    slow = run_bench(8, 20)
    assert slow["config"]["local_steps"] == 10 and run_bench(2, 1e6)["config"] is None
    assert slow["timings"][0]["seconds"] == pytest.approx(2 * 7 / 8 * 32e8 / 20e6, rel=0.1)
    with pytest.raises(SystemExit, match="pass --megabits"):
        cli.main(["bench", "--machines", "8"])


def test_bench_errors_name_the_launcher_and_invalid_bits():
    with pytest.raises(SystemExit, match="torchrun"):
        cli.main(["bench"])
    with pytest.raises(SystemExit, match="bits must be"):
        cli.main(["bench", "--bits", "20"])
    assert not torch.distributed.is_initialized()
