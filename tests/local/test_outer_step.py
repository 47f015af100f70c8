"""The outer step converges wherever DDP does, and preserves edits, pruning and frozen layers."""

import functools
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import vcllm_comm
from helpers import all_equal, random_tensor
from support.ranks import run_ranks
from vcllm_comm import ConfigError

WIDTH = 96


@functools.cache
def generate_inputs(seed):
    return random_tensor(256, WIDTH, seed=seed)


class Regression:
    """Learns y = Wx, for inputs whose variances span `conditioning`."""

    def __init__(self, create_optimizer, conditioning=1, dtype=torch.float32, mask=None, **options):
        self.target = (random_tensor(WIDTH, WIDTH, seed=1) / WIDTH**0.5).to(dtype)
        self.mask = mask
        self.steps = 0
        self.scales = torch.logspace(0, -math.log10(conditioning) / 2, WIDTH, dtype=dtype)
        layer = nn.Linear(WIDTH, WIDTH, bias=False, dtype=dtype)
        layer.weight.data.copy_(
            random_tensor(WIDTH, WIDTH, seed=2) / 20 * (1 if mask is None else mask)
        )
        self.model, self.weight = DistributedDataParallel(layer), layer.weight
        self.optimizer = create_optimizer([self.weight])
        options = {"local_steps": 10, "codec": "quant"} | options
        self.state = vcllm_comm.register(self.model, optimizer=self.optimizer, **options)

    def train(self, step_count):
        for _ in range(step_count):
            self.steps += 1
            inputs = (
                generate_inputs(100 * self.steps + dist.get_rank()).to(self.scales) * self.scales
            )
            self.model.zero_grad()
            ((self.model(inputs) - inputs @ self.target.T).square().sum(1).mean() / 2).backward()
            if self.mask is not None and self.weight.grad is not None:
                self.weight.grad *= self.mask
            self.optimizer.step()
        return self

    def finish(self):
        self.state.synchronize()
        assert self.state.stats().compression_ratio > 3
        return self.weight.detach().clone()

    def compute_loss(self):
        return ((self.weight - self.target) * self.scales).square().mean().item()


def create_adam_factory(lr):
    return lambda parameters: torch.optim.Adam(parameters, lr)


OPTIMIZERS = {
    "SGD": (lambda p, lr: torch.optim.SGD(p, lr), 0.01, 0.8),
    "momentum": (lambda p, lr: torch.optim.SGD(p, lr, momentum=0.9), 0.003, 0.2),
    "Adam": (lambda p, lr: torch.optim.Adam(p, lr), 0.002, 0.03),
    "Adagrad": (lambda p, lr: torch.optim.Adagrad(p, lr), 0.02, 0.2),
}


def solve_quadratics(seed, case_count):
    """Return each case that ends far from both the solution and what plain averaging reaches."""
    generator = random.Random(seed)
    failures = []
    for index in range(case_count):
        name, (optimizer_factory, min_lr, max_lr) = [*OPTIMIZERS.items()][index % len(OPTIMIZERS)]
        lr = min_lr * (max_lr / min_lr) ** generator.random()
        period = generator.choice([2, 5, 10, 20])
        case = {"conditioning": generator.choice([1, 30, 1e4]), "local_steps": period}
        case |= {
            "sync_delay": generator.choice([1, 2, period]),
            "bits": generator.choice([1, 2, 6]),
        }

        def create_optimizer(parameters, optimizer_factory=optimizer_factory, lr=lr):
            return optimizer_factory(parameters, lr)

        boosted = Regression(create_optimizer, **case)
        plain = Regression(create_optimizer, outer_boost=1, outer_momentum=0, **case)
        initial_loss = boosted.compute_loss()
        for run in (boosted, plain):
            run.train(max(160, 24 * period)).finish()
        loss, plain_loss = boosted.compute_loss(), plain.compute_loss()
        if not loss < min(max(10 * plain_loss, initial_loss / 20), initial_loss / 5):
            failures.append((name, lr, case, initial_loss, loss, plain_loss))
    return failures


@pytest.mark.parametrize(("machine_count", "case_count"), [(2, 8), (5, 4)])
def test_outer_step_converges_on_quadratics_like_plain_averaging(machine_count, case_count):
    assert not run_ranks(solve_quadratics, machine_count, machine_count, case_count)[0]


class MasterAdam(torch.optim.Optimizer):
    """Steps fp32 master weights. `storage` is "state", "inner" or "flat"."""

    def __init__(self, parameters, storage):
        super().__init__(parameters, {})
        self.storage = storage
        self.inner = None

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        if self.inner is None:
            master = weight.to(torch.float32, copy=True)
            if self.storage == "state":
                self.state[weight]["master"] = master
            elif self.storage == "flat":
                master = torch.cat([master.view(-1), torch.zeros(32)])
            self.inner = torch.optim.Adam([master], 3e-3)
        (master,) = self.inner.param_groups[0]["params"]
        master.grad = torch.zeros_like(master)
        master.grad.view(-1)[: weight.numel()] = weight.grad.view(-1)
        self.inner.step()
        weight.copy_(master.view(-1)[: weight.numel()].view_as(weight))


def check_convergence():
    for create_optimizer in (create_adam_factory(1e-2), lambda p: torch.optim.SGD(p, 0.5)):
        run = Regression(create_optimizer)
        initial_loss = run.compute_loss()
        run.train(300).finish()
        assert run.compute_loss() < 1e-3 * initial_loss


def check_master_weights():
    expected = Regression(create_adam_factory(3e-3)).train(60).finish()
    for storage in ("state", "inner"):
        assert torch.equal(
            Regression(lambda p, storage=storage: MasterAdam(p, storage)).train(60).finish(),
            expected,
        )
    run = Regression(lambda p: MasterAdam(p, "inner"), dtype=torch.bfloat16)
    initial_loss = run.compute_loss()
    run.train(100).finish()
    run.train(150).finish()
    assert run.compute_loss() < 1e-3 * initial_loss
    # The optimizer that has masters is not the one that the script passes.
    run = Regression(lambda p: torch.optim.SGD(p, 0.0))
    master_optimizer = MasterAdam([run.weight], "state")
    run.optimizer.register_step_pre_hook(lambda *_: master_optimizer.step())
    assert torch.equal(run.train(60).finish(), expected)
    with pytest.raises(ConfigError, match="one flat buffer"):
        Regression(lambda p: MasterAdam(p, "flat")).train(1)


def check_no_drift_at_zero_learning_rate():
    for dtype, tolerance in ((torch.bfloat16, 2**-8), (torch.float32, 1e-4)):
        run = Regression(create_adam_factory(1e-3), dtype=dtype).train(40)
        run.optimizer.param_groups[0]["lr"] = 0
        converged_weights = run.train(100).weight.detach().float()
        assert (
            run.train(60).weight - converged_weights
        ).norm() < tolerance * converged_weights.norm()


def check_edit_is_applied_once():
    for step, lr in ((15, 0.0), (10, 0.0), (31, 1e-6)):
        run = Regression(create_adam_factory(lr)).train(step)
        before = run.weight.detach().clone()
        run.weight.data.mul_(0.5)
        after = run.train(60).finish()
        assert (after * before).sum() / before.square().sum() == pytest.approx(0.5, abs=0.01)


def check_pruned_weights_stay_zero():
    mask = random_tensor(WIDTH, WIDTH, seed=3) > 0
    run = Regression(create_adam_factory(1e-3), mask=mask)
    for _ in range(45):
        assert torch.equal(run.train(1).weight != 0, mask)
    assert torch.equal(run.finish() != 0, mask)
    # Step 21 has a pending sync, and step 25 has none.
    for step in (21, 25):
        run = Regression(lambda p: torch.optim.SGD(p, 0.02)).train(step)
        run.mask = mask
        run.weight.data.mul_(mask)
        assert torch.equal(run.train(40).weight != 0, mask)
        assert torch.equal(run.finish() != 0, mask)


class DistillationModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.teacher = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, inputs):
        return (self.second(self.first(inputs)) - inputs).square().mean()


def train_with_frozen_layer_and_teacher():
    module = DistillationModel()
    model = DistributedDataParallel(module, find_unused_parameters=True)
    optimizer = torch.optim.Adam([*module.first.parameters(), *module.second.parameters()], 1e-3)
    state = vcllm_comm.register(model, optimizer=optimizer, local_steps=5, codec="quant")
    weight_history = []
    for step in range(120):
        module.first.requires_grad_(step < 20)
        optimizer.zero_grad()
        model(random_tensor(32, WIDTH, seed=100 * step + dist.get_rank())).backward()
        optimizer.step()
        module.teacher.weight.data.lerp_(module.second.weight.data, 0.2)
        weight_history.append(module.first.weight.detach().clone())
    assert (weight_history[-1] - weight_history[70]).norm() < 0.02 * (
        weight_history[20] - weight_history[0]
    ).norm()
    state.synchronize()
    assert (
        module.teacher.weight - module.second.weight
    ).norm() < 0.05 * module.second.weight.norm()
    return module.teacher.weight.detach()


CHECKS = (
    check_convergence,
    check_master_weights,
    check_no_drift_at_zero_learning_rate,
    check_edit_is_applied_once,
    check_pruned_weights_stay_zero,
)


@pytest.mark.parametrize("check", CHECKS)
def test_outer_step_invariants(check):
    run_ranks(check, 3)


def test_frozen_layer_does_not_drift_and_teacher_ends_equal():
    assert all_equal(run_ranks(train_with_frozen_layer_and_teacher, 3))
