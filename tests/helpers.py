import functools
import os
import subprocess
import traceback
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import vcllm_comm
from support.ranks import run_ranks
from support.workloads import language
from vcllm_comm.checkpoint.reading import parse_states
from vcllm_comm.exchange import plan
from vcllm_comm.network.channel import Channel

ROOT = Path(__file__).parent.parent
IMPORT_ENVIRONMENT = {"PYTHONPATH": f"{ROOT}:{ROOT}/tests:{ROOT}/scripts"}
"""The environment in which a new process can import these helpers and `support`."""
FIXTURES = Path(__file__).parent / "fixtures"
TEXT = Path(__file__).parent / "data/shakespeare.txt"
"""The first 2,000 lines of Tiny Shakespeare. Python's own texts change with its release."""
CPU = torch.device("cpu")
CODECS = ("h264", "quant")
"""One video codec, and quant."""
parametrize_codec = pytest.mark.parametrize("codec", CODECS)
parametrize_backend = pytest.mark.parametrize("on_nccl", [False, True], ids=["gloo", "as on NCCL"])


def random_tensor(*shape, seed=0):
    """Return normal values, drawn in fp64: fp32 draws depend on the CPU's vector instructions."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).float()


def compute_snr_db(expected, actual):
    expected, actual = expected.double().cpu(), actual.double().cpu()
    return 10 * torch.log10(expected.square().sum() / (expected - actual).square().sum()).item()


def all_equal(tensors):
    return all(torch.equal(tensor, tensors[0]) for tensor in tensors)


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().reshape(-1).float().cpu() for tensor in tensors])


def gather_full_tensor(tensor):
    """Return a DTensor's full value. On gloo, `full_tensor`'s collective can corrupt the heap."""
    if not hasattr(tensor, "device_mesh"):
        return tensor
    full_tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    local_view = full_tensor
    mesh = tensor.device_mesh
    groups = []
    for axis, placement in enumerate(tensor.placements):
        if not placement.is_replicate():
            length = local_view.shape[placement.dim]
            shard_length = -(-length // mesh.size(axis))
            start = min(shard_length * mesh.get_local_rank(axis), length)
            local_view = local_view.narrow(placement.dim, start, min(shard_length, length - start))
            groups.append(mesh.get_group(axis))
    local_view.copy_(tensor.detach().to_local())
    for group in groups:
        dist.all_reduce(full_tensor, group=group)
    return full_tensor


def all_gather_objects(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def flatten_gradients(model):
    return flatten_tensors(p.grad for p in model.parameters() if p.grad is not None)


def get_saved_state(state):
    (saved_state,) = parse_states(state.state_dict())
    return saved_state


def get_residuals(state):
    return get_saved_state(state).get_tensors("carried_error")


def run_command(*command, **options):
    """Run `command` to completion, with its stdout and stderr merged as text in `stdout`."""
    environment = os.environ | options.pop("env", {})
    return subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
        **options,
    )


class CaseResults:
    """Runs `{name: (function, *arguments)}` on one set of ranks. `[name]` gives results by rank."""

    def __init__(self, cases, world_size, set_up, **options):
        self._results_by_rank = run_ranks(_run_cases, world_size, cases, *set_up, **options)

    def __getitem__(self, name):
        results = [rank_results[name] for rank_results in self._results_by_rank]
        for result in results:
            assert not isinstance(result, _Failure), result
        return results


class _Failure(str):
    pass


def _run_cases(cases, set_up, *settings):
    set_up(*settings)
    results = {}
    for name, (function, *arguments) in cases.items():
        try:
            results[name] = function(*arguments)
        except Exception:
            results[name] = _Failure(traceback.format_exc())
    return results


@functools.cache
def compute_real_gradients():
    """Return the weight gradients of a GPT after 10 steps on real text.

    It trains in fp64, because fp32 results depend on the CPU's vector instructions.
    """
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        workload = language.create_gpt_workload("small", TEXT.read_bytes(), 10, CPU)
    finally:
        torch.set_default_dtype(torch.float32)
    generator = torch.Generator().manual_seed(0)
    for _ in range(workload.steps):
        workload.optimizer.zero_grad()
        workload.model(*workload.draw_batch(generator)).backward()
        workload.optimizer.step()
    return {name: p.grad.float() for name, p in workload.model.named_parameters() if p.dim() > 1}


def create_mlp(width=96, layers=3):
    torch.manual_seed(0)
    return nn.Sequential(
        *(module for _ in range(layers) for module in (nn.Linear(width, width), nn.Tanh()))
    )


def create_hooked_model(module, ddp=None, **options):
    model = DistributedDataParallel(module, **(ddp or {}))
    return model, vcllm_comm.register(model, **options)


def use_small_rounds():
    return mock.patch.dict(
        plan.LIMITS,
        {
            device_type: limits._replace(min_shard_values=4096)
            for device_type, limits in plan.LIMITS.items()
        },
    )


def skip_or_fail_in_ci(reason):
    """Skip the test, or fail it in CI, where every dependency must be present."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def skip_without_nvenc():
    try:
        vcllm_comm.compress(torch.zeros(4096, device="cuda"), backend="nvenc")
    except vcllm_comm.EngineError as error:
        if "has no NVENC" not in str(error):
            raise
        pytest.skip("this GPU has no NVENC")


def simulate_nccl(enabled=True):
    """Mimic NCCL: use only collectives, on the calling thread and in the user's group."""

    def create_without_gloo(*arguments, from_group=Channel.from_group):
        channel = from_group(*arguments)
        channel.is_gloo = False
        return channel

    return (
        mock.patch.object(Channel, "from_group", create_without_gloo) if enabled else nullcontext()
    )


def compute_batch_loss(model, step, width=96):
    """Return a regression loss on a batch that depends only on the rank and `step`."""
    inputs = random_tensor(32, width, seed=100 * step + dist.get_rank()).to(
        next(model.parameters())
    )
    return (model(inputs) - inputs.roll(1, 1).tanh()).square().mean()


def train_steps(model, steps, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 1.0)
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = compute_batch_loss(model, step)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def record_weights(linear):
    """Return a list that collects the weight and bias used by each forward and backward pass."""
    snapshots = []
    forward = linear.forward

    def record_snapshot(*_):
        snapshots.append((linear.weight.detach().float().clone(), linear.bias.detach().clone()))

    def record_and_forward(inputs):
        record_snapshot()
        outputs = forward(inputs)
        if outputs.requires_grad:
            outputs.register_hook(record_snapshot)
        # The framework's hook on the output gathers the weights, and must run before this one.
        return outputs.clone()

    linear.forward = record_and_forward
    return snapshots


class FixedGradientModel(nn.Module):
    """A model whose gradients equal the arguments of `forward`."""

    def __init__(self, *shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, *target_gradients):
        return sum(
            (weight * gradient).sum()
            for weight, gradient in zip(self.weights, target_gradients, strict=True)
        )


def reduce_gradients(model, *local_gradients):
    """Return the reduced `local_gradients`, from a wrapped `FixedGradientModel`."""
    model.zero_grad()
    model(*local_gradients).backward()
    return [parameter.grad.clone() for parameter in model.parameters()]
