"""FSDP2's sharding dimensions, dtypes, finalization and custom collectives, versus plain FSDP2."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
)
from torch.distributed.tensor import Shard
from torch.nn.functional import mse_loss

import vcllm_comm
from fsdp_helpers import create_hybrid_mesh, gather_and_flatten, shard_model
from helpers import (
    CPU,
    FIXTURES,
    CaseResults,
    FixedGradientModel,
    compute_batch_loss,
    compute_snr_db,
    create_mlp,
    flatten_tensors,
    gather_full_tensor,
    get_residuals,
    random_tensor,
    record_weights,
    train_steps,
)
from local_helpers import assign_machines, create_sharded_job
from support.faults import corrupt_received_packet, inject_on_rank
from support.ranks import run_ranks
from vcllm_comm import ConfigError, ExchangeError
from vcllm_comm.pipeline import CompressedStage
from vcllm_comm.registration import create_adapter

RANK_COUNT = 4
# On 4 ranks, 101 leaves the last shard short, and 5 leaves it empty.
UNEVEN_SHAPES = [(96, 101), (2048, 5), (6, 33, 65)]


def register_model(model, **options):
    return vcllm_comm.register(model, **{"codec": "quant", "bits": 4} | options)


def create_mesh(is_hybrid):
    return create_hybrid_mesh(2, 2) if is_hybrid else init_device_mesh("cpu", (RANK_COUNT,))


def shard_on_dimension(dimension):
    return lambda parameter: Shard(min(dimension, parameter.dim() - 1))


def compute_mean(model, local_gradients):
    model.zero_grad()
    model(*local_gradients).backward()
    return [gather_full_tensor(parameter.grad) for parameter in model.parameters()]


def create_random_gradients(rank, step=0):
    return [random_tensor(*shape, seed=10 * step + rank) for shape in UNEVEN_SHAPES]


def reduce_uneven_shards(is_hybrid, dimension):
    options = {"mesh": create_mesh(is_hybrid), "shard_placement_fn": shard_on_dimension(dimension)}
    by_rank = [create_random_gradients(rank) for rank in range(RANK_COUNT)]
    expected = [sum(gradients) / RANK_COUNT for gradients in zip(*by_rank, strict=True)]
    for exclude, max_error in ((["*"], 1e-5), ([], 0.6)):
        model = fully_shard(FixedGradientModel(*UNEVEN_SHAPES), **options)
        state = register_model(model, bits=6, exclude=exclude)
        actual = compute_mean(model, by_rank[dist.get_rank()])
        for actual_mean, expected_mean in zip(actual, expected, strict=True):
            assert (actual_mean - expected_mean).abs().max() < max_error
            assert compute_snr_db(expected_mean, actual_mean) > 20
    assert state.stats().compression_ratio > 3


def check_zeros_and_infinities_in_uneven_shards(is_hybrid):
    options = {"mesh": create_mesh(is_hybrid), "shard_placement_fn": shard_on_dimension(1)}
    model = fully_shard(FixedGradientModel(*UNEVEN_SHAPES), **options)
    register_model(model)
    mask = random_tensor(96, 101, seed=99) > 0
    for step in range(3):
        gradients = create_random_gradients(dist.get_rank(), step)
        gradients[0] *= mask
        gradients[1][7 * step] = 0
        if (step, dist.get_rank()) == (2, 1):
            gradients[2][5, 32, 60] = torch.inf
        masked, with_zero_row, with_infinity = compute_mean(model, gradients)
        assert not masked[~mask].any() and not with_zero_row[7 * step].any()
        assert (masked[mask] != 0).float().mean() > 0.9
    assert (~with_infinity.isfinite()).nonzero().tolist() == [[5, 32, 60]]


def gather_uneven_weights():
    torch.manual_seed(0)
    model = nn.Linear(101, 96)
    expected = model.weight.detach().clone()
    used_weights = record_weights(model)
    fully_shard(model, shard_placement_fn=shard_on_dimension(1))
    register_model(model, weight_bits=8)
    model(random_tensor(4, 101)).sum().backward()
    (forward_weight, _), (backward_weight, _) = used_weights
    first_rank_weight = forward_weight.clone()
    dist.broadcast(first_rank_weight, 0)
    assert torch.equal(forward_weight, first_rank_weight)
    assert torch.equal(forward_weight, backward_weight)
    assert 35 < compute_snr_db(expected, forward_weight) < 70


def resume_with_uneven_shards():
    def create_job(mesh=None):
        options = {"mesh": mesh, "shard_placement_fn": shard_on_dimension(1)}
        model = fully_shard(FixedGradientModel(*UNEVEN_SHAPES), **options)
        return model, register_model(model)

    (model, state), (resumed, resumed_state) = create_job(), create_job()
    compute_mean(model, create_random_gradients(dist.get_rank()))
    saved = copy.deepcopy(state.state_dict())
    resumed_state.load_state_dict(saved)
    gradients = create_random_gradients(dist.get_rank(), 1)
    assert torch.equal(
        flatten_tensors(compute_mean(model, gradients)),
        flatten_tensors(compute_mean(resumed, gradients)),
    )
    return saved


def take_local_steps_with_uneven_shards():
    weight_deltas = []
    for options in ({}, {"shard_placement_fn": shard_on_dimension(1)}):
        job = create_sharded_job(
            2, 2, create_mlp(101), 101, options, bits=8, outer_boost=1, local_steps=2
        )
        job.train(range(5))
        job.state.synchronize()
        weight_deltas.append(
            gather_and_flatten(job.model.parameters())
            - flatten_tensors(create_mlp(101).parameters())
        )
    assert compute_snr_db(*weight_deltas) > 25 and job.state.stats().compression_ratio > 3


def reduce_mixed_gradient_dtypes(is_hybrid):
    means = []
    for is_compressed in (False, True):
        model = create_mlp()
        model[0].bias.grad_dtype = model[4].weight.grad_dtype = torch.bfloat16
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
        fully_shard(model, mesh=create_mesh(is_hybrid), mp_policy=policy)
        state = register_model(model, exclude=["2.*"]) if is_compressed else None
        compute_batch_loss(model, 0).backward()
        means.append({name: gather_full_tensor(p.grad) for name, p in model.named_parameters()})
    for name, expected in means[0].items():
        assert means[1][name].dtype == expected.dtype
        assert compute_snr_db(expected, means[1][name]) > (100 if name.startswith("2.") else 15), (
            name
        )
    assert state.stats().compression_ratio > 1.5  # A third of the values are excluded.


def accumulate_without_the_last_layer():
    class Truncated(nn.Sequential):
        def forward(self, inputs, layer_count=6):
            return nn.Sequential(*[*self][:layer_count])(inputs)

    means = []
    for is_compressed in (False, True):
        model = fully_shard(Truncated(*create_mlp()), mesh=create_hybrid_mesh(2, 2))
        state = register_model(model) if is_compressed else None
        for layer_count in (6, 4):
            model.set_requires_all_reduce(layer_count == 4)
            model(random_tensor(8, 96, seed=dist.get_rank()), layer_count).square().sum().backward()
        means.append([gather_full_tensor(parameter.grad) for parameter in model.parameters()])
    assert min(itertools.starmap(compute_snr_db, zip(*means, strict=True))) > 15
    assert state.stats().steps == 1 and state.stats().compression_ratio > 3


def run_deferred_backward(model, step, is_synced=False, is_async=False, scale=lambda loss: loss):
    model.set_manual_backward_finalization(True)
    model.set_requires_gradient_sync(is_synced)
    scale(compute_batch_loss(model, step)).backward()
    model.set_requires_gradient_sync(True)
    if handle := model.finalize_backward(async_op=is_async):
        handle.wait()


def finalize_manually(is_hybrid):
    mesh = create_mesh(is_hybrid)
    reference = shard_model(create_mlp(), mesh=mesh)
    compute_batch_loss(reference, 0).backward()
    for is_synced, is_async in itertools.product((False, True), repeat=2):
        model = shard_model(create_mlp(), mesh=mesh)
        state = register_model(model)
        run_deferred_backward(model, 0, is_synced, is_async)
        means = (
            gather_and_flatten(p.grad for p in module.parameters()) for module in (reference, model)
        )
        assert 15 < compute_snr_db(*means) < 60 and state.step == state.stats().steps == 1
    with (
        inject_on_rank(1, corrupt_received_packet()),
        pytest.raises(ExchangeError, match="checksum"),
    ):
        run_deferred_backward(model, 1)


def finalize_manually_with_a_loss_scaler():
    """A loss scale that doubles in each step must give bitwise the same weights as no scaling."""
    weights = []
    for is_scaled in (False, True):
        model = shard_model(create_mlp())
        register_model(model)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=is_scaled)
        for step in range(3):
            optimizer.zero_grad()
            run_deferred_backward(model, step, scale=scaler.scale)
            scaler.step(optimizer)
            scaler.update()
        weights.append(gather_and_flatten(model.parameters()))
    assert torch.equal(*weights)


def finalize_manually_under_local_steps():
    weights = []
    for is_manual in (False, True):
        job = create_sharded_job(2, 2, create_mlp(), 96, local_steps=2)
        for step in range(6):
            job.optimizer.zero_grad()
            if is_manual:
                run_deferred_backward(job.model, step)
            else:
                compute_batch_loss(job.model, step).backward()
            # One machine skips a step, as its loss scaler might.
            if dist.get_rank() < 2 or step != 2:
                job.optimizer.step()
        assert job.state.stats().steps == 6
        job.state.synchronize()
        weights.append(gather_and_flatten(job.model.parameters()))
    assert torch.equal(*weights)


def train_a_sharded_pipeline(schedule_class, stage_class):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stages", "shards"))
    stage_rank = mesh.get_local_rank("stages")
    is_single_stage = schedule_class is Schedule1F1B
    stage_count = 2 if is_single_stage else 4
    means = []
    indices = range(stage_rank, stage_count, 2)
    inputs = random_tensor(4, 64, 128, seed=mesh.get_local_rank("shards"))
    for is_compressed in (False, True):
        modules = [create_mlp(128, stage_count)[2 * index : 2 * index + 2] for index in indices]
        modules = [fully_shard(module, mesh=mesh["shards"]) for module in modules]
        states = [register_model(module) for module in modules if is_compressed]
        cls = stage_class if is_compressed else PipelineStage
        stages = [
            cls(module, index, stage_count, CPU, group=mesh.get_group("stages"))
            for module, index in zip(modules, indices, strict=True)
        ]
        schedule = schedule_class(stages[0] if is_single_stage else stages, 4, mse_loss)
        for step in (1, 2):
            nn.ModuleList(modules).zero_grad()
            schedule.step(*[inputs] * (stage_rank == 0), target=inputs.roll(1, 2))
            assert [state.step for state in states] == [step] * len(states)
        means.append(gather_and_flatten(p.grad for module in modules for p in module.parameters()))
    assert 14 < compute_snr_db(*means) < 60
    assert all(state.stats().compression_ratio > 6 for state in states)


class CustomCollective:
    def __call__(self, *_, **__):
        raise AssertionError("The model must be rejected before this is called.")


def check_custom_reductions_raise():
    for setter_name, is_hybrid in [
        ("set_custom_all_reduce", True),
        ("set_custom_reduce_scatter", False),
        ("set_all_reduce_hook", False),
    ]:
        unregistered_model, registered_model = (
            fully_shard(create_mlp(), mesh=create_mesh(is_hybrid)) for _ in range(2)
        )
        assert not create_adapter(unregistered_model).has_custom_reduction
        register_model(registered_model)
        for model in (unregistered_model, registered_model):
            getattr(model, setter_name)(CustomCollective())
        assert create_adapter(unregistered_model).has_custom_reduction
        with pytest.raises(ConfigError, match=f"has called {setter_name}"):
            register_model(unregistered_model)
        with pytest.raises(ConfigError, match=f"has called {setter_name}"):
            train_steps(registered_model, [0])


def run_an_all_reduce_hook_under_hsdp():
    model = fully_shard(create_mlp(), mesh=create_hybrid_mesh(2, 2))
    register_model(model)
    hook_inputs = []
    model.set_all_reduce_hook(lambda mean: hook_inputs.append(mean.clone()))
    compute_batch_loss(model, 0).backward()
    assert torch.equal(
        *hook_inputs, flatten_tensors(parameter.grad.to_local() for parameter in model.parameters())
    )


LAYOUTS = {"FSDP": False, "HSDP": True}
CASES = {
    **{
        f"{function.__name__}, {layout}": (function, is_hybrid)
        for function in (
            check_zeros_and_infinities_in_uneven_shards,
            reduce_mixed_gradient_dtypes,
            finalize_manually,
        )
        for layout, is_hybrid in LAYOUTS.items()
    },
    **{
        f"uneven dimension {dimension}, {layout}": (reduce_uneven_shards, is_hybrid, dimension)
        for dimension in range(3)
        for layout, is_hybrid in LAYOUTS.items()
    },
    **{
        f"{schedule.__name__}, {stage.__name__}": (train_a_sharded_pipeline, schedule, stage)
        for schedule, stage in [
            (Schedule1F1B, CompressedStage),
            (ScheduleInterleaved1F1B, PipelineStage),
            (ScheduleInterleavedZeroBubble, PipelineStage),
        ]
    },
    **{
        function.__name__: (function,)
        for function in (
            gather_uneven_weights,
            resume_with_uneven_shards,
            take_local_steps_with_uneven_shards,
            accumulate_without_the_last_layer,
            finalize_manually_with_a_loss_scaler,
            finalize_manually_under_local_steps,
            run_an_all_reduce_hook_under_hsdp,
            check_custom_reductions_raise,
        )
    },
}


@pytest.fixture(scope="module")
def outcomes():
    return CaseResults(CASES, RANK_COUNT, (assign_machines, "aabb"), timeout_seconds=60)


@pytest.mark.parametrize("case", CASES)
def test_a_feature_matches_plain_fsdp(outcomes, case):
    assert len(outcomes[case]) == RANK_COUNT


def load_on_two_ranks(four_rank_states):
    model = fully_shard(
        FixedGradientModel(*UNEVEN_SHAPES), shard_placement_fn=shard_on_dimension(1)
    )
    state = register_model(model)
    with pytest.warns(UserWarning, match="another shape of device mesh"):
        state.load_state_dict(four_rank_states)
    assert state.step == 1 and not state.stats().carried_error

    saved = torch.load(FIXTURES / f"fsdp-columns-v4/rank{dist.get_rank()}.pt")
    state = register_model(
        fully_shard(FixedGradientModel((48, 96)), shard_placement_fn=shard_on_dimension(1))
    )
    state.load_state_dict(saved)
    (expected,) = saved[f"rank{dist.get_rank()}"]["tensors"].values()
    assert expected.any() and torch.equal(
        flatten_tensors(get_residuals(state).values()), expected.flatten()
    )


def test_a_residual_that_is_ordered_by_rank_loads_only_on_as_many_ranks(outcomes):
    run_ranks(load_on_two_ranks, 2, outcomes["resume_with_uneven_shards"])
