"""`local_steps` under HSDP and DeepSpeed, on two machines of two ranks."""

import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

import deepspeed_helpers as ds
import vcllm_comm
from fsdp_helpers import IrregularModel, gather_and_flatten
from helpers import (
    CaseResults,
    all_equal,
    compute_batch_loss,
    compute_snr_db,
    create_mlp,
    flatten_tensors,
)
from local_helpers import WIDTH, Job, assign_machines, create_sharded_job, save_and_reload
from vcllm_comm import ConfigError

VCLLM_OPTIONS = {"local_steps": 4, "codec": "quant"}


def synchronize_and_gather(job):
    job.state.synchronize()
    return gather_and_flatten(job.model.parameters())


def match_ddp():
    """One replica per machine, and then two.

    `outer_boost` is 1, since whitening acts on each rank's rows, which differ under DDP.
    """
    ddp_job = Job.start(exclude=["*"], outer_boost=1)
    ddp_job.train(range(9))
    expected = ddp_job.finish()
    initial_weights = flatten_tensors(create_mlp(WIDTH).parameters())
    for mesh in ((2, 2), (4, 1)):
        for options, min_snr_db in (({"exclude": ["*"]}, 80), ({"bits": 4}, 18)):
            job = create_sharded_job(*mesh, outer_boost=1, **options)
            job.train(range(9))
            assert (
                compute_snr_db(
                    expected - initial_weights, synchronize_and_gather(job) - initial_weights
                )
                > min_snr_db
            )
        stats = job.state.stats()
        assert stats.steps == 9 and stats.overall_ratio > 15 and stats.local_bytes_sent > 0
    return synchronize_and_gather(job)


def resume_under_hsdp():
    def create_job():
        policy = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
        return create_sharded_job(2, 2, IrregularModel(), 96, policy, local_steps=4)

    job, resumed = create_job(), create_job()
    job.train(range(5))
    resumed.state.load_state_dict(save_and_reload(job.state.state_dict()))
    for current_job in (job, resumed):
        current_job.train(range(5, 10))
    assert torch.equal(synchronize_and_gather(job), synchronize_and_gather(resumed))
    return synchronize_and_gather(job)


def skip_and_accumulate_under_hsdp():
    job = create_sharded_job(2, 2)
    for step in range(8):
        job.optimizer.zero_grad()
        for microbatch in range(2):
            job.model.set_requires_gradient_sync(step % 2 == 0 or microbatch == 1)
            compute_batch_loss(job.model, 2 * step + microbatch, WIDTH).backward()
        if dist.get_rank() < 2 or step not in (1, 2, 7):
            job.optimizer.step()
        dist.barrier()
    weights = synchronize_and_gather(job)
    assert job.state.stats().steps == 8
    return weights


def reject_plain_fsdp():
    with pytest.raises(ConfigError, match=r"2-D mesh \(HSDP\)"):
        create_sharded_job(1, 4)
    return torch.zeros(1)


HSDP_CASES = [match_ddp, resume_under_hsdp, skip_and_accumulate_under_hsdp, reject_plain_fsdp]


@pytest.fixture(scope="module")
def hsdp_outcomes():
    return CaseResults(
        {case.__name__: (case,) for case in HSDP_CASES}, 4, set_up=(assign_machines, "aabb")
    )


@pytest.mark.parametrize("case", HSDP_CASES)
def test_hsdp(hsdp_outcomes, case):
    assert all_equal(hsdp_outcomes[case.__name__])


def match_ddp_without_cross_machine_all_reduce():
    assign_machines("aabb")
    engine = ds.build_engine({"gradient_clipping": 0.02}, VCLLM_OPTIONS)
    model = torch.nn.parallel.DistributedDataParallel(ds.Model())
    optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)
    state = vcllm_comm.register(model, optimizer=optimizer, **VCLLM_OPTIONS)
    for step in range(7):
        optimizer.zero_grad()
        model(ds.create_batch(engine, step)).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.02) > 0.02
        optimizer.step()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        ds.train_engine(engine, range(7))
    assert {dist.get_world_size(call.kwargs.get("group")) for call in all_reduce.mock_calls} == {2}
    state.synchronize()
    engine.vcllm.synchronize()
    initial_weights = flatten_tensors(ds.Model().parameters())
    assert (
        compute_snr_db(
            flatten_tensors(model.parameters()) - initial_weights,
            ds.gather_weights(engine) - initial_weights,
        )
        > 25
    )
    assert engine.vcllm.stats().compression_ratio > 10
    return ds.gather_weights(engine)


def resume_under_deepspeed(settings):
    """Under fp16, only one machine skips a step."""
    assign_machines("aabb")
    directory = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(directory)
    engine, resumed = (ds.build_engine(settings, VCLLM_OPTIONS) for _ in range(2))
    if engine.fp16_enabled():
        loss = engine(ds.create_batch(engine, 0))
        engine.backward(loss * (torch.inf if dist.get_rank() == 3 else 1))
        engine.step()
    ds.train_engine(engine, range(4))
    engine.global_steps += dist.get_rank() // 2  # Simulates uneven inputs.
    engine.save_checkpoint(*directory, tag="saved")
    resumed.load_checkpoint(*directory)
    assert resumed.skipped_steps == (engine.fp16_enabled() and dist.get_rank() >= 2)
    for current_engine in (engine, resumed):
        ds.train_engine(current_engine, range(4, 9))
        current_engine.vcllm.synchronize()
    assert torch.equal(ds.gather_weights(engine), ds.gather_weights(resumed))
    assert engine.vcllm.stats().compression_ratio > 5
    return ds.gather_weights(engine)


def reject_under_deepspeed():
    for expected_message, settings in {
        "ZeRO-2 shards over all ranks": ds.create_zero_config(2),
        'optimizer.type to "AdamW"': {"optimizer": {"type": "VcllmAdam", "params": {}}},
    }.items():
        with pytest.raises(ConfigError, match=expected_message):
            ds.build_engine(settings, VCLLM_OPTIONS)
    with pytest.raises(ConfigError, match="sends in every step"):
        vcllm_comm.deepspeed.CompressedBackend(config=VCLLM_OPTIONS)
    return torch.zeros(1)


ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}}}
DEEPSPEED_CASES = {
    "as DDP": (match_ddp_without_cross_machine_all_reduce,),
    "fp32": (resume_under_deepspeed, ds.ACCUMULATION),
    "bf16": (resume_under_deepspeed, ds.BF16 | ADAM),
    "fp16": (resume_under_deepspeed, ds.UNSCALED_FP16),
    "refusals": (reject_under_deepspeed,),
}


@pytest.fixture(scope="module")
def deepspeed_outcomes():
    return ds.DeepSpeedResults(DEEPSPEED_CASES, world_size=4)


@pytest.mark.parametrize("case", DEEPSPEED_CASES)
def test_deepspeed(deepspeed_outcomes, case):
    assert all_equal(deepspeed_outcomes[case])
