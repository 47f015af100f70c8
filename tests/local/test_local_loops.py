"""`local_steps` in typical training loops. One set of ranks runs every case."""

import copy
import gc
import logging
import pickle
import weakref
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import vcllm_comm
from helpers import (
    CaseResults,
    all_equal,
    compute_batch_loss,
    compute_snr_db,
    create_mlp,
    flatten_tensors,
    get_saved_state,
    random_tensor,
)
from local_helpers import WIDTH, Job, assign_machines
from vcllm_comm import Config, ConfigError, register


def mock_logger_warning():
    return mock.patch.object(logging.getLogger("vcllm_comm"), "warning")


def skip_steps_on_one_machine():
    """The barrier simulates a script's collectives, which deadlock if step counts differ."""
    results = []
    for fused in (False, True):
        model = DistributedDataParallel(create_mlp(WIDTH))
        scaler = torch.amp.GradScaler("cpu")
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=fused)
        state = register(
            model, optimizer=optimizer, grad_scaler=scaler, local_steps=6, codec="quant"
        )
        for step in range(12):
            overflows = dist.get_rank() == 3 and step in (0, 1, 2, 5, 11)
            loss = compute_batch_loss(model, step, WIDTH) * (torch.inf if overflows else 1)
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            dist.barrier()
        state.synchronize()
        assert scaler.get_scale() == 2 ** (11 if dist.get_rank() >= 2 else 16)
        assert state.stats().steps == 12 and state.stats().compression_ratio > 10
        results.append(flatten_tensors(model.parameters()))
    assert results[0].isfinite().all()
    return torch.stack(results)


def accumulate_gradients():
    results = []
    for uses_no_sync in (False, True):
        job = Job.start(exclude=["*"])
        for step in range(7):
            job.optimizer.zero_grad()
            for microbatch in range(3):
                with job.model.no_sync() if uses_no_sync and microbatch < 2 else nullcontext():
                    (compute_batch_loss(job.model, 3 * step + microbatch, WIDTH) / 3).backward()
            job.optimizer.step()
        results.append(job.finish())
        assert job.state.stats().steps == 7
    assert compute_snr_db(*results) > 100
    return results[0]


def count_steps_in_irregular_loops():
    """Accumulated zero gradients, a gradient that is never cleared, and reentrant checkpoints."""

    class Recomputed(nn.Sequential):
        def forward(self, inputs):
            return self[2:](checkpoint(self[0], inputs.requires_grad_(), use_reentrant=True))

        def __getitem__(self, index):
            return nn.Sequential(*self)[index]

    model = DistributedDataParallel(Recomputed(*create_mlp(WIDTH)))
    optimizer = torch.optim.AdamW([*model.parameters()][1:])
    state = register(model, optimizer=optimizer, local_steps=6, codec="quant")
    is_second_machine = dist.get_rank() >= 2
    for step in range(6):
        optimizer.zero_grad(set_to_none=step < 3)
        for microbatch in range(2):
            (
                compute_batch_loss(model, step, WIDTH) * (microbatch or not is_second_machine)
            ).backward()
        if not (is_second_machine and step in (1, 3)):
            optimizer.step()
    assert state.stats().steps == 6
    state.synchronize()
    return flatten_tensors(model.parameters())


def load_after_a_dummy_step():
    job = Job.start()
    get_state_dict(job.model, job.optimizer)
    for parameter in job.model.parameters():
        parameter.data += 1
    loaded_weights = job.get_weights()
    job.optimizer.param_groups[0]["lr"] = 0
    job.train(range(7))
    assert torch.equal(job.finish(), loaded_weights) and job.state.stats().steps == 7
    return loaded_weights


def average_buffers():
    norm = nn.BatchNorm1d(WIDTH)
    job = Job.start(nn.Sequential(*create_mlp(WIDTH, 1), norm))
    job.train(range(7))
    means = [torch.empty(WIDTH) for _ in range(4)]
    dist.all_gather(means, norm.running_mean)
    assert not torch.equal(means[0], means[2])
    job.finish()
    torch.testing.assert_close(norm.running_mean, sum(means) / 4)
    return job.get_weights()


def join_with_uneven_machines():
    job = Job.start()
    previous_weights = job.get_weights()
    for step_counts in ((3, 17), (8, 0)):
        with job.model.join():
            for step in range(step_counts[dist.get_rank() // 2]):
                job.train([step])
        assert not torch.equal(previous_weights, job.get_weights())
        previous_weights = job.get_weights()
    return job.get_weights()


class MixedParameterModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(50, WIDTH, sparse=True)
        self.conv = nn.Conv2d(8, 64, 3).to(memory_format=torch.channels_last)
        self.bf16_layer = nn.Linear(WIDTH, WIDTH).bfloat16()
        self.tied = nn.Linear(WIDTH, WIDTH)
        self.tied_alias = self.tied
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.fp64_scale = nn.Parameter(torch.tensor(1 + 1e-12, dtype=torch.float64))
        self.complex_scale = nn.Parameter(torch.ones(WIDTH, dtype=torch.complex64))

    def forward(self, inputs):
        inputs = inputs.float()
        hidden = self.bf16_layer(inputs.bfloat16()).float() + self.embedding(torch.arange(32))
        hidden = self.tied_alias(self.tied(self.frozen(hidden)).tanh()) * self.complex_scale.real
        return hidden * self.fp64_scale.float() + self.conv(inputs.view(1, 8, 32, -1)).mean()


def train_mixed_parameter_types():
    model = MixedParameterModel()
    job = Job.start(model)
    job.optimizer.param_groups[0].update(lr=0.3, momentum=0)
    job.train(range(8))
    job.finish()
    for (name, parameter), initial_parameter in zip(
        model.named_parameters(), MixedParameterModel().parameters(), strict=True
    ):
        assert torch.equal(parameter, initial_parameter) == name.startswith("frozen"), name
    assert model.fp64_scale != model.fp64_scale.float() and job.state.stats().compression_ratio > 10
    return flatten_tensors(
        torch.view_as_real(p) if p.is_complex() else p for p in model.parameters()
    )


def use_ddp_options():
    """Every DDP option and wrapper gives bit-identical weights."""

    def train(wrap, wrap_optimizer=lambda optimizer: optimizer):
        module = create_mlp(WIDTH)
        model = wrap(module)
        optimizer = wrap_optimizer(torch.optim.SGD(module.parameters(), 5.0))
        state = register(model, optimizer=optimizer, local_steps=4, codec="quant")
        for step in range(5):
            optimizer.zero_grad()
            optimizer.step(lambda step=step: compute_batch_loss(model, step, WIDTH).backward())
        state.synchronize()
        assert state.stats().steps == 5
        return flatten_tensors(module.parameters())

    def wrap_in_namespace(inner):
        return SimpleNamespace(optimizer=inner, zero_grad=inner.zero_grad, step=inner.step)

    flags = ("find_unused_parameters", "static_graph", "gradient_as_bucket_view")
    results = [train(partial(DistributedDataParallel, **{flag: True})) for flag in flags]
    results += [train(replicate), train(DistributedDataParallel, wrap_in_namespace)]
    results.append(
        train(lambda module: torch.compile(DistributedDataParallel(module), backend="eager"))
    )
    assert all_equal(results)
    return results[0]


def shard_outer_state():
    job = Job.start(create_mlp(WIDTH, 6), local_steps=4)
    momentum_size = sum(
        b.values.numel() for b in get_saved_state(job.state).blocks if b.tensor_type == "momentum"
    )
    assert momentum_size == pytest.approx(len(job.get_weights()) / 2, rel=0.35)
    total = torch.tensor(momentum_size)
    dist.all_reduce(total, group=job.model.process_group)
    assert total == len(job.get_weights())
    return total


def load_only_on_rank_zero():
    job = Job.start()
    job.model.module[0].bias.data += dist.get_rank() == 0
    with mock_logger_warning() as warning:
        job.train(range(3))
        assert warning.called == (dist.get_rank() == 0)
    job.finish()
    assert job.model.module[0].bias.min() > 0.5
    return job.get_weights()


def copy_and_delete_model():
    job = Job.start()
    job.train(range(3))
    for model_copy in (copy.deepcopy(job.model), pickle.loads(pickle.dumps(job.model))):
        assert model_copy.process_group is dist.group.WORLD
        model_copy.load_state_dict(job.model.state_dict())
        assert torch.equal(flatten_tensors(model_copy.parameters()), job.get_weights())
    weights = job.finish()
    state_ref = weakref.ref(job.state)
    job.state = None
    gc.collect()
    assert state_ref() is not None
    del job
    gc.collect()
    assert state_ref() is None
    return weights


def use_the_same_script_without_local_steps():
    job = Job.start(local_steps=1)
    job.train(range(2))
    assert isinstance(job.state, vcllm_comm.HookState)
    return job.finish()


def reject_unsupported_setups():
    model = DistributedDataParallel(create_mlp())
    optimizer = torch.optim.SGD(model.parameters())
    sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD)
    for expected_message, options in {
        "Pass optimizer=optimizer": {},
        "none of this model's": {"optimizer": torch.optim.SGD(create_mlp().parameters())},
        "use a plain optimizer": {"optimizer": sharded},
        "local_steps differs": {"optimizer": optimizer, "local_steps": 1 + 4 * dist.get_rank()},
    }.items():
        with pytest.raises(ConfigError, match=expected_message):
            register(model, **{"local_steps": 4} | options)
    with pytest.raises(ConfigError, match=r"register\(model, optimizer="):
        vcllm_comm.HookState(model, Config(local_steps=4))
    model.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(ConfigError, match="hook or local_steps already"):
        register(model, optimizer=optimizer, local_steps=4)

    job = Job.start(nn.Sequential(nn.Linear(WIDTH, WIDTH).requires_grad_(False), create_mlp(WIDTH)))
    for local_steps in (4, 1):
        with pytest.raises(ConfigError, match="local_steps already"):
            register(job.model, optimizer=job.optimizer, local_steps=local_steps)
    job.model.requires_grad_()
    with pytest.raises(ConfigError, match=r"0\.weight was frozen"):
        job.train(range(2))
    return random_tensor(1)


CASES = [
    skip_steps_on_one_machine,
    accumulate_gradients,
    count_steps_in_irregular_loops,
    load_after_a_dummy_step,
    average_buffers,
    join_with_uneven_machines,
    train_mixed_parameter_types,
    use_ddp_options,
    shard_outer_state,
    load_only_on_rank_zero,
    copy_and_delete_model,
    use_the_same_script_without_local_steps,
    reject_unsupported_setups,
]


@pytest.fixture(scope="module")
def outcomes():
    return CaseResults(
        {case.__name__: (case,) for case in CASES}, 4, set_up=(assign_machines, "aabb")
    )


@pytest.mark.parametrize("case", CASES)
def test_replicas_end_equal(outcomes, case):
    assert all_equal(outcomes[case.__name__])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"local_steps": 0}, "1 or more"),
        ({"local_steps": 4, "sync_delay": 5}, "at most local_steps"),
        ({"local_steps": 4, "outer_momentum": 1}, "under 1"),
        ({"local_steps": 4, "outer_lr": "nan"}, "above 0"),
        ({"local_steps": 4, "outer_boost": 0.5}, "from 1 to 8"),
        ({"local_steps": 4, "adaptive": True}, "adaptive does not work with local_steps"),
        ({"offload": True}, "offload needs local_steps"),
    ],
)
def test_invalid_settings_raise_config_error(options, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        Config(**options)
