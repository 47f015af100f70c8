"""Training on GPUs. If there are too few, ranks share them, and NCCL connects them by sockets."""

import math
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import deepspeed_helpers as ds
import vcllm_comm
from helpers import (
    ROOT,
    FixedGradientModel,
    all_equal,
    compute_snr_db,
    create_hooked_model,
    create_mlp,
    flatten_tensors,
    random_tensor,
    reduce_gradients,
    run_command,
    train_steps,
    use_small_rounds,
)
from local_helpers import WIDTH, Job
from support import releases
from support.ranks import run_ranks
from vcllm_comm.cli.selftest.training import allow_nccl_on_shared_gpu

pytestmark = pytest.mark.gpu

SLOW_CYCLES = 50_000_000


def init_gpu_group(transport):
    """Returns this rank's device, and a group of all ranks."""
    gpu_count = torch.cuda.device_count()
    rank = dist.get_rank()
    torch.cuda.set_device(rank % gpu_count)
    if gpu_count < dist.get_world_size():
        allow_nccl_on_shared_gpu(rank)
    device = torch.device("cuda", rank % gpu_count)
    return device, dist.new_group(
        backend=transport, device_id=device if transport == "nccl" else None
    )


def train_on_gpus(transport, settings, ranks_per_machine=1):
    os.environ["GROUP_RANK"] = str(dist.get_rank() // ranks_per_machine)
    device, group = init_gpu_group(transport)
    ddp_options = {"process_group": group, "bucket_cap_mb": 0.03}
    uncompressed_losses = train_steps(
        DistributedDataParallel(create_mlp(layers=6).to(device), **ddp_options), range(20)
    )

    def train_model(is_delayed):
        with use_small_rounds():
            model, state = create_hooked_model(
                create_mlp(layers=6).to(device), ddp_options, **settings
            )
        if is_delayed:
            model.module[0].weight.register_hook(lambda _: torch.cuda._sleep(SLOW_CYCLES))
        assert train_steps(model, range(20))[-1] == pytest.approx(uncompressed_losses[-1], rel=0.02)
        stats = state.stats()
        assert stats.bits_per_value < 2.1 and not stats.exact_fallbacks
        assert stats.bytes_sent <= stats.uncompressed_bytes / 8
        assert (stats.local_bytes_sent > 0) == (ranks_per_machine > 1)
        return flatten_tensors(model.parameters())

    weights = train_model(is_delayed=False)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert compute_snr_db(weights, train_model(is_delayed=True)) > 35
    return weights


def run_local_steps_on_gpus(transport, settings):
    os.environ["GROUP_RANK"] = str(dist.get_rank() // 2)
    device, group = init_gpu_group(transport)
    updates = []
    for options in ({"exclude": ["*"]}, {}, {"offload": True}):
        # outer_boost=1 disables whitening, which applies to each machine's pseudo-gradient
        # separately in the uncompressed run.
        options |= settings | {"bits": 4, "outer_boost": 1}
        job = Job.start(create_mlp(WIDTH).to(device), {"process_group": group}, **options)
        start = job.get_weights()
        # A busy training stream exposes a snapshot or a correction that is used too early.
        job.optimizer.register_step_pre_hook(lambda *_: torch.cuda._sleep(SLOW_CYCLES))
        job.train(range(15))
        updates.append(job.finish() - start)
    assert compute_snr_db(*updates[:2]) > 15 and compute_snr_db(*updates[1:]) > 35
    assert job.state.stats().compression_ratio > 15
    return updates[-1]


def synchronize_mixed_dtypes():
    device, group = init_gpu_group("gloo")
    model = create_mlp().to(device)
    model[-1].spare = torch.nn.Parameter(random_tensor(96, 96).to(device, torch.bfloat16))
    job = Job.start(model, {"process_group": group, "find_unused_parameters": True}, width=96)
    job.train(range(3))
    before = job.get_weights()
    assert (
        compute_snr_db(before, job.finish()) > 10
        and compute_snr_db(random_tensor(96, 96), model[-1].spare) > 40
    )


def test_local_steps_with_mixed_dtypes():
    run_ranks(synchronize_mixed_dtypes, 2)


@pytest.mark.parametrize("transport", ["gloo", "nccl"])
def test_local_steps(engine, transport):
    assert all_equal(run_ranks(run_local_steps_on_gpus, 4, transport, engine))


@pytest.mark.parametrize(("transport", "world_size"), [("nccl", 1), ("gloo", 2), ("nccl", 2)])
def test_ddp_hook_keeps_ranks_equal(transport, world_size, engine):
    assert all_equal(run_ranks(train_on_gpus, world_size, transport, engine))


@pytest.mark.parametrize(("world_size", "ranks_per_machine"), [(3, 1), (4, 2)])
def test_more_ranks_with_auto_codec(world_size, ranks_per_machine):
    assert all_equal(run_ranks(train_on_gpus, world_size, "nccl", {}, ranks_per_machine))


def resume_on_gpus(state_dtype):
    device, group = init_gpu_group("nccl")

    def create_model():
        with use_small_rounds():
            settings = {"codec": "quant", "state_dtype": state_dtype}
            return create_hooked_model(
                create_mlp(layers=6).to(device), {"process_group": group}, **settings
            )

    (model, state), (resumed, resumed_state) = create_model(), create_model()
    train_steps(model, range(3))
    resumed.load_state_dict(model.state_dict())
    resumed_state.load_state_dict(state.state_dict())
    for replica in (model, resumed):
        train_steps(replica, range(3, 6))
    assert state.stats().compression_ratio > 8
    return flatten_tensors(model.parameters()), flatten_tensors(resumed.parameters())


@pytest.mark.parametrize("state_dtype", ["float32", "int4"])
def test_resume_is_bit_identical(state_dtype):
    by_rank = run_ranks(resume_on_gpus, 2, state_dtype)
    assert all_equal([weights for rank_weights in by_rank for weights in rank_weights])


def run_hook_on_busy_gpu():
    """Returns, for each bucket, whether the hook returned before the GPU had reached it."""
    device, group = init_gpu_group("nccl")
    ddp_options = {"process_group": group, "bucket_cap_mb": 0.03}
    model = DistributedDataParallel(create_mlp(layers=6).to(device), **ddp_options)
    is_early = []
    with use_small_rounds():
        state = vcllm_comm.HookState(model, vcllm_comm.Config(codec="quant"))

    def record_hook(state, bucket):
        torch.cuda._sleep(10 * SLOW_CYCLES * (bucket.index() == 0))
        reached = torch.cuda.current_stream().record_event()
        future = vcllm_comm.hook(state, bucket)
        is_early.append(not reached.query())
        return future

    model.register_comm_hook(state, record_hook)
    train_steps(model, range(3))
    is_early.clear()
    train_steps(model, range(1))
    return is_early


def test_on_nccl_only_the_last_bucket_waits_for_the_gpu():
    for *others, last in run_ranks(run_hook_on_busy_gpu, 2):
        assert len(others) > 2 and all(others) and not last


def overflow_on_one_rank():
    device, group = init_gpu_group("nccl")
    scaler = torch.amp.GradScaler(init_scale=1.0)
    gradient = random_tensor(256, 256).to(device)
    model, state = create_hooked_model(
        FixedGradientModel((256, 256)).to(device), {"process_group": group}, grad_scaler=scaler
    )
    reduce_gradients(model, gradient)
    before = state.stats().carried_error
    gradient[5, 5] = torch.inf if dist.get_rank() else 0
    (mean,) = reduce_gradients(model, gradient)
    return bool(mean.isfinite().all()), before, state.stats().carried_error


def test_overflow_reaches_every_rank_and_leaves_residuals_unchanged():
    for is_finite, before, after in run_ranks(overflow_on_one_rank, 2):
        assert not is_finite and after == before > 0


def measure_scratch_bytes():
    device, group = init_gpu_group("nccl")
    shapes = [(8192, 4096)] * 20
    ddp_options = {"process_group": group, "gradient_as_bucket_view": True}
    model, state = create_hooked_model(
        FixedGradientModel(*shapes).to(device), ddp_options, codec="quant"
    )
    gradient = torch.randn(shapes[0], device=device)
    for _ in range(3):
        model.zero_grad(set_to_none=False)
        loss = model(*[gradient] * len(shapes))
        torch.cuda.reset_peak_memory_stats()
        loss.backward()
    assert state.stats().compression_ratio > 15
    # Backward allocates one gradient before it adds that to the bucket.
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() - gradient.nbytes


def test_scratch_memory_is_under_a_gigabyte():
    if torch.cuda.get_device_properties(0).total_memory < 20e9:
        pytest.skip("needs 20 GB")
    assert max(run_ranks(measure_scratch_bytes, 2)) < 1e9


def all_reduce_on_gpus():
    device, group = init_gpu_group("nccl")
    return vcllm_comm.all_reduce(
        random_tensor(700, 300, seed=dist.get_rank()).to(device), group
    ).cpu()


def test_all_reduce():
    means = run_ranks(all_reduce_on_gpus, 2)
    assert all_equal(means)
    assert (
        17
        < compute_snr_db(
            (random_tensor(700, 300, seed=0) + random_tensor(700, 300, seed=1)) / 2, means[0]
        )
        < 30
    )


def init_default_nccl_group():
    """Replaces the default group with an NCCL one, and returns this rank's device."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    store = dist.group.WORLD.get_group_store()
    device, _ = init_gpu_group("gloo")
    dist.destroy_process_group()
    dist.init_process_group(
        "nccl",
        store=dist.PrefixStore("nccl", store),
        rank=rank,
        world_size=world_size,
        device_id=device,
    )
    return device


def train_fsdp_on_gpus(shape, settings):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    device = init_default_nccl_group()
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    start = flatten_tensors(create_mlp(256).parameters())
    updates = []
    for bits in (None, 4):
        model = create_mlp(256).to(device)
        for module in (*model[::2], model):
            fully_shard(module, mesh=mesh)
        state = bits and vcllm_comm.fsdp.register(model, bits=bits, **settings)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for step in range(4):
            optimizer.zero_grad()
            model(
                random_tensor(32, 256, seed=10 * step + dist.get_rank()).to(device)
            ).std().backward()
            optimizer.step()
        updates.append(
            flatten_tensors(parameter.full_tensor() for parameter in model.parameters()) - start
        )
    return compute_snr_db(*updates), state.stats().compression_ratio


@pytest.mark.parametrize("settings", [{}, {"weight_bits": 8}], ids=["gradients", "weights too"])
@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=["fsdp", "hsdp"])
@pytest.mark.skipif(torch.__version__ < "2.16", reason="FSDP2 needs PyTorch 2.16")
def test_fsdp(shape, settings):
    for snr, ratio in run_ranks(train_fsdp_on_gpus, math.prod(shape), shape, settings):
        assert snr > 15 and ratio > 7


def train_deepspeed_on_gpus(stage, settings):
    init_default_nccl_group()
    releases.load_release(accelerator="cuda")
    zero = ds.create_zero_config(stage, overlap_comm=True, reduce_bucket_size=15_000) | ds.BF16
    block = settings | {"bits": 4} | ({"weight_bits": 8 if stage == 3 else 4} if stage else {})
    updates = []
    for vcllm_block in (None, block):
        model = ds.build_engine(zero, vcllm_block)
        start = ds.gather_weights(model)
        ds.train_engine(model, range(4))
        updates.append(ds.gather_weights(model) - start)
    assert model.vcllm.stats().exact_fallbacks == 0
    return compute_snr_db(*updates), model.vcllm.stats().compression_ratio


@pytest.mark.parametrize("stage", range(4))
def test_deepspeed(stage, engine):
    pytest.importorskip("deepspeed")
    for snr, ratio in run_ranks(train_deepspeed_on_gpus, 2, stage, engine):
        # ZeRO-3 sends 4 + 8 + 8 bits a value in place of 3 * 16, which is 2.4 times fewer.
        assert snr > 15 and ratio > (2.3 if stage == 3 else 3)


def test_selftest():
    result = run_command(
        sys.executable, "-m", "vcllm_comm", "selftest", "--values", "1e8", cwd=ROOT
    )
    assert result.returncode == 0, result.stdout
    assert "software quant encodes" in result.stdout and "over nccl" in result.stdout
