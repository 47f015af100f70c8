"""What `local_steps` computes and sends under DDP."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.parallel import DistributedDataParallel

from helpers import (
    CODECS,
    all_equal,
    compute_snr_db,
    create_mlp,
    flatten_tensors,
    parametrize_codec,
    random_tensor,
)
from local_helpers import WIDTH, Job, assign_machines
from support.faults import delay_encoder, inject_on_rank
from support.network import Network
from support.ranks import read_bytes_at_barrier, run_ranks
from vcllm_comm import Config
from vcllm_comm.exchange.plan import TensorSpec
from vcllm_comm.methods.local_steps.fragments import partition_parameters
from vcllm_comm.methods.local_steps.outer import OuterOptimizer
from vcllm_comm.methods.local_steps.whitening import whiten_matrices
from vcllm_comm.network.transport import Transport


def compute_reference_weights(machines, step_count, boost, period=6, delay=2):
    """The documented algorithm at step scale 1, uncompressed, with one fragment per layer."""
    config = Config()
    machine_names = sorted(set(machines))
    models = [create_mlp(WIDTH) for _ in machine_names]
    optimizers = [torch.optim.SGD(model.parameters(), 5.0, momentum=0.5) for model in models]
    machine_weights = [
        machines.count(machine_name) / len(machines) for machine_name in machine_names
    ]
    local_weights = [[p.data for p in model.parameters()] for model in models]
    global_weights = [weight.clone() for weight in local_weights[0]]
    momenta = [*map(torch.zeros_like, global_weights)]
    pending_corrections = []

    def apply_corrections():
        while pending_corrections:
            weight, correction = pending_corrections.pop()
            weight += correction

    for step in range(1, step_count + 1):
        for machine_name, model, optimizer in zip(machine_names, models, optimizers, strict=True):
            ranks = [rank for rank, name in enumerate(machines) if name == machine_name]
            inputs = torch.cat(
                [random_tensor(32, WIDTH, seed=100 * (step - 1) + rank) for rank in ranks]
            )
            optimizer.zero_grad()
            (model(inputs) - inputs.roll(1, 1).tanh()).square().mean().backward()
            optimizer.step()
        if step % delay == 0:
            apply_corrections()
            layer = (step // delay - 1) % (period // delay)
            momentum = config.outer_momentum
            for i in (2 * layer, 2 * layer + 1):
                pseudo_gradients = [weights[i] - global_weights[i] for weights in local_weights]
                boosted_gradients = [
                    boost * whiten_matrices(gradient[None])[0]
                    if gradient.dim() > 1 and boost > 1
                    else gradient
                    for gradient in pseudo_gradients
                ]
                mean = sum(
                    fraction * gradient
                    for fraction, gradient in zip(machine_weights, boosted_gradients, strict=True)
                )
                momenta[i] = momentum * momenta[i] + mean
                update = config.outer_lr * (mean + momentum * momenta[i])
                global_weights[i] += update
                pending_corrections += [
                    (w[i], update - gradient)
                    for w, gradient in zip(local_weights, pseudo_gradients, strict=True)
                ]
    apply_corrections()
    return sum(
        fraction * flatten_tensors(weights)
        for fraction, weights in zip(machine_weights, local_weights, strict=True)
    )


def force_full_step_scale(self, step_scales, *_):
    step_scales["scale"] = 1
    return step_scales


@mock.patch.object(OuterOptimizer, "compute_step_scales", force_full_step_scale)
@mock.patch(
    "vcllm_comm.methods.local_steps.fragmented_replica.compute_fragment_count", lambda *_: 3
)
def train_cases(machines, cases):
    assign_machines(machines)
    results = []
    for options in cases:
        job = Job.start(**options)
        job.train(range(15))
        results.append((job.get_weights(), job.finish(), job.state.stats()))
    return results


@pytest.mark.parametrize(("machines", "boost"), [("abc", 2), ("aabb", 1), ("abbb", 1)])
def test_weights_match_the_reference_algorithm(machines, boost):
    """Owners whiten a compressed mean tile by tile, which the reference omits."""
    cases = [{"outer_boost": boost} | options for options in ({"exclude": ["*"]}, {"bits": 6})]
    uncompressed, compressed = zip(
        *run_ranks(train_cases, len(machines), machines, cases), strict=True
    )
    initial_weights = flatten_tensors(create_mlp(WIDTH).parameters())
    expected = compute_reference_weights(machines, 15, boost)
    for by_rank, min_snr_db in ((uncompressed, 70), (compressed, 22 if boost == 1 else 3)):
        local_weights, final_weights, stats = zip(*by_rank, strict=True)
        for machine_name, weights in zip(machines, local_weights, strict=True):
            assert torch.equal(weights, local_weights[0]) == (machine_name == "a")
            assert torch.equal(weights, local_weights[machines.index(machine_name)])
        assert (
            all_equal(final_weights)
            and compute_snr_db(expected - initial_weights, final_weights[0] - initial_weights)
            > min_snr_db
        )
    assert sum(s.uncompressed_bytes for s in stats) > 15 * sum(s.bytes_sent for s in stats)


def train_and_count_bytes():
    initial_bytes = read_bytes_at_barrier()
    model = DistributedDataParallel(create_mlp(WIDTH))
    baseline = Job(model, torch.optim.SGD(model.parameters(), 5.0, momentum=0.5), None, WIDTH)
    initial_loss, baseline_loss = baseline.train([0]), baseline.train(range(1, 60))
    baseline_bytes = read_bytes_at_barrier() - initial_bytes
    for codec in CODECS:
        job = Job.start(local_steps=10, bits=1, codec=codec)
        initial_bytes = read_bytes_at_barrier()
        job.train(range(59))
        job.finish()
        bytes_sent = read_bytes_at_barrier() - initial_bytes
        stats = job.state.stats()
        assert initial_loss - job.train([59]) > 0.7 * (initial_loss - baseline_loss) > 0
        assert baseline_bytes > 140 * bytes_sent and stats.bytes_sent == pytest.approx(
            bytes_sent, rel=0.1
        )
        assert stats.steps == 59 and stats.compression_ratio > 150 and stats.stall_seconds > 0


def test_training_converges_with_under_one_percent_of_the_bytes(network_namespace):
    run_ranks(train_and_count_bytes, 2, network=Network((1, 1)))


def measure_snr_after_one_update(error_feedback):
    """With an outer step that only averages, the global weights converge to the mean."""
    options = {"outer_lr": 1, "outer_momentum": 0, "outer_boost": 1}
    job = Job.start(bits=1, error_feedback=error_feedback, **options)
    initial_weights = job.get_weights()
    job.train([0])
    expected = job.get_weights() / dist.get_world_size()
    dist.all_reduce(expected)
    job.optimizer.param_groups[0]["lr"] = 0
    job.train(range(1, 14))
    return compute_snr_db(expected - initial_weights, job.finish() - initial_weights)


def test_error_feedback_delivers_the_residual_in_later_syncs():
    snr_with_feedback, snr_without_feedback = (
        run_ranks(measure_snr_after_one_update, 3, error_feedback)[0]
        for error_feedback in (True, False)
    )
    assert snr_with_feedback > snr_without_feedback + 20


def train_with_delays(codec):
    def train(**options):
        job = Job.start(codec=codec, **options)
        for step in range(9):
            job.train([step])
            time.sleep(delay_seconds * (step % 2 == dist.get_rank()))
        return job.finish()

    delay_seconds = 0
    results = [train()]
    delay_seconds = 0.03
    with inject_on_rank(1, delay_encoder(codec, 0.05)):
        return [*results, train(offload=True)]


@parametrize_codec
def test_neither_timing_nor_offload_changes_the_result(codec):
    assert all_equal(
        [weights for results in run_ranks(train_with_delays, 2, codec) for weights in results]
    )


def train_with_blocked_transfer():
    """The transfer blocks until step 5, so a step that waited for the sync would time out."""
    job = Job.start(sync_delay=3)
    original_start = Transport.start_all_to_all
    losses, steps_at_transfer = [], []

    def start_after_five_steps(*args, **options):
        deadline = time.monotonic() + 30
        while len(losses) < 5 and time.monotonic() < deadline:
            time.sleep(0.01)
        steps_at_transfer.append(len(losses))
        return original_start(*args, **options)

    with mock.patch.object(Transport, "start_all_to_all", start_after_five_steps):
        for step in range(6):
            losses.append(job.train([step]))
    assert steps_at_transfer[0] == 5


def test_training_overlaps_a_pending_sync():
    run_ranks(train_with_blocked_transfer, 2)


def synchronize_repeatedly():
    job = Job.start()
    initial_weights = job.get_weights()
    setup_bytes = job.state.stats().bytes_sent
    assert (
        torch.equal(job.finish(), initial_weights)
        and job.state.stats().bytes_sent < setup_bytes + 100
    )
    results = []
    for start, stop in ((0, 1), (1, 7), (7, 16)):
        job.train(range(start, stop))
        results.append(job.finish())
        assert torch.equal(job.finish(), results[-1])
    # Weights that a script sets between two training phases are kept.
    job.model.module.load_state_dict(create_mlp(WIDTH).state_dict())
    job.optimizer.param_groups[0]["lr"] = 0
    job.train([16])
    assert torch.equal(job.finish(), initial_weights)
    return torch.stack(results)


def test_training_continues_after_synchronize_at_any_step():
    assert all_equal(run_ranks(synchronize_repeatedly, 2))


def check_sync_metrics():
    job = Job.start()
    for step in range(30):
        job.train([step])
        time.sleep(0.15 * (dist.get_rank() == 1))
    stats = job.state.stats()
    assert (stats.machines, stats.late_machine) == (3, 1)
    assert 0 < stats.drift < 1 and stats.outer_step > 0.1 and 0 < stats.outer_trust <= 1
    job.finish()


def test_stats_report_the_latest_sync_metrics():
    run_ranks(check_sync_metrics, 3)


@given(
    st.lists(st.lists(st.integers(0, 3000), max_size=2), min_size=1, max_size=12),
    st.integers(1, 6),
    st.integers(1, 8),
)
def test_every_row_is_in_exactly_one_slice(shapes, fragment_count, route_count):
    specs = [TensorSpec(str(i), tuple(shape), torch.float32) for i, shape in enumerate(shapes)]
    fragments = partition_parameters(specs, fragment_count, route_count)
    assert [*map(len, fragments)] == [route_count] * fragment_count
    for spec in (spec for spec in specs if spec.size):
        rows = torch.arange(spec.shape[0] if spec.shape else 1)
        slices = [
            p for fragment in fragments for route in fragment for p in route if p.name == spec.name
        ]
        assert torch.equal(torch.cat([slice_.select_rows(rows) for slice_ in slices]), rows)


def test_large_embedding_is_split_evenly_among_fragments_and_routes():
    shapes = [(128_000, 4096), *[(4096, 4096)] * 30]
    specs = {str(i): TensorSpec(str(i), shape, torch.float32) for i, shape in enumerate(shapes)}
    partitions = [
        route for fragment in partition_parameters([*specs.values()], 5, 8) for route in fragment
    ]
    sizes = [
        sum(slice_.to_spec(specs[slice_.name]).size for slice_ in partition)
        for partition in partitions
    ]
    assert max(sizes) < 1.2 * sum(sizes) / 40
