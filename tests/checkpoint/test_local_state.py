"""Saving and resuming under `local_steps`, on other machines too."""

import copy
import json
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from helpers import (
    CaseResults,
    all_equal,
    all_gather_objects,
    compute_snr_db,
    create_hooked_model,
    create_mlp,
    flatten_tensors,
    gather_full_tensor,
    get_saved_state,
)
from local_helpers import WIDTH, Job, assign_machines, create_sharded_job
from support.ranks import run_ranks
from vcllm_comm import StateError
from vcllm_comm.checkpoint.files import Checkpoint


def create_model_with_buffers():
    return nn.Sequential(*create_mlp(WIDTH), nn.BatchNorm1d(WIDTH, affine=False))


def resume_at_each_phase(machines, codec):
    assign_machines(machines)
    job, saves = Job.start(create_model_with_buffers(), codec=codec), {}
    for step in range(12):
        if step == 8:
            job.finish()
        if step in (0, 4, 5, 8):
            with job.state.shared_weights():
                saves[step] = job.save()
                assert all_equal(
                    all_gather_objects(flatten_tensors(job.model.state_dict().values()))
                )
        job.train([step])
    expected = job.finish()
    resumed = Job.start(create_model_with_buffers(), codec=codec, offload=True)
    for first_step, saved in saves.items():
        resumed.load(saved)
        assert resumed.state.step == first_step
        if first_step < 8:
            resumed.train(range(first_step, 8))
            resumed.finish()
        resumed.train(range(8, 12))
        assert torch.equal(resumed.finish(), expected), first_step
        assert all(map(torch.equal, resumed.model.buffers(), job.model.buffers()))
        resumed.train(range(3))  # So that the next load finds a sync pending.
    assert job.state.stats().compression_ratio > 10
    return expected


@pytest.mark.parametrize(
    ("machines", "codec"), [("ab", "h264"), ("aabbb", "quant"), ("aabbcc", "quant")]
)
def test_resume_is_bit_exact_with_a_sync_pending(machines, codec):
    assert all_equal(run_ranks(resume_at_each_phase, len(machines), machines, codec))


def collect_state(job):
    """The shared model, the outer momentum by parameter, and this machine's weights and moments."""
    with job.state.shared_weights():
        shared = flatten_tensors(map(gather_full_tensor, job.model.parameters()))
    part, momentum = get_saved_state(job.state), {}
    local_blocks = [
        (b.name, b.offset, b.values) for b in part.blocks if b.tensor_type == "momentum"
    ]
    for name, offset, values in (
        b
        for r, blocks in enumerate(all_gather_objects(local_blocks))
        if r in part.layout.member_ranks
        for b in blocks
    ):
        momentum[name, offset] = values
    moments = [
        gather_full_tensor(moments_by_name["momentum_buffer"])
        for moments_by_name in job.optimizer.state.values()
    ]
    return (
        shared,
        flatten_tensors(momentum[key] for key in sorted(momentum)),
        flatten_tensors(moments),
    )


def start_job_on_layout(layout, **options):
    machines, *mesh = layout
    assign_machines(machines)
    return create_sharded_job(*mesh, **options) if mesh else Job.start(**options)


def save_everywhere(directory, layout):
    job = start_job_on_layout(layout)
    job.train(range(9))
    dcp.save({"run": {"vcllm": job.state.state_dict()}}, checkpoint_id=directory / "dcp")
    job.state.save(Checkpoint(str(directory / layout[0][dist.get_rank()]), 9))
    return collect_state(job)


def resume_from_one_machine(directory, layout, options):
    """From the last machine's directory, a list of its states, and a distributed checkpoint."""

    def load_from_dcp(state):
        dcp.load(saved := {"run": {"vcllm": state.state_dict()}}, checkpoint_id=directory / "dcp")
        state.load_state_dict(saved["run"]["vcllm"])

    results = []
    for load in (
        lambda state: state.load(Checkpoint(str(directory / "c"), 9)),
        lambda state: state.load_state_dict([*map(torch.load, (directory / "c").glob("*.pt"))]),
        load_from_dcp,
    ):
        job = start_job_on_layout(layout, **options)
        load(job.state)
        results.append(collect_state(job))
        before = job.train([9])
        job.train(range(10, 24))
        assert job.train([9]) < before and job.state.step == 25
        job.state.synchronize()
        assert all_equal(
            all_gather_objects(flatten_tensors(map(gather_full_tensor, job.model.parameters())))
        )
    return results


@pytest.mark.parametrize(
    ("before", "afters"),
    [
        (("aabbcc",), [(("ab",), {}), (("aaab",), {"local_steps": 4}), (("aabb", 2, 2), {})]),
        (("aacc", 2, 2), [(("abc",), {}), (("aaabbb", 2, 3), {})]),
    ],
    ids=["DDP", "HSDP"],
)
def test_one_machines_files_resume_on_any_layout(tmp_path, before, afters):
    saved = run_ranks(save_everywhere, len(before[0]), tmp_path, before)
    shared, momentum, last_moments = saved[-1]
    assert momentum.any() and not torch.equal(saved[0][2], last_moments)
    for layout, options in afters:
        for results in run_ranks(
            resume_from_one_machine, len(layout[0]), tmp_path, layout, options
        ):
            for actual in results:
                assert torch.equal(actual[0], shared) and torch.equal(actual[1], momentum)
                assert any(torch.equal(actual[2], moments) for *_, moments in saved)
            assert all(torch.equal(actual[2], last_moments) for actual in results[:2])


def resume_through_dcp(directory):
    """Loading our state restores each machine's optimizer. Without it, all get the first's."""
    job = Job.start()
    job.train(range(5))
    model, moments = get_state_dict(job.model, job.optimizer)
    dcp.save({"model": model, "optim": moments, "vcllm": job.state}, checkpoint_id=directory)
    resumed = Job.start()
    model, moments = get_state_dict(resumed.model, resumed.optimizer)
    dcp.load({"model": model, "optim": moments}, checkpoint_id=directory)
    set_state_dict(
        resumed.model, resumed.optimizer, model_state_dict=model, optim_state_dict=moments
    )
    assert torch.equal(resumed.get_weights(), all_gather_objects(job.get_weights())[0])
    assert torch.equal(collect_state(resumed)[2], all_gather_objects(collect_state(job)[2])[0])
    dcp.load({"vcllm": resumed.state}, checkpoint_id=directory)
    for training_job in (job, resumed):
        training_job.train(range(5, 9))
    assert torch.equal(job.finish(), resumed.finish())
    return job.get_weights()


def resume_without_one_machine(directory):
    """One machine's files are missing, and then its weights are non-finite when it saves."""
    for is_non_finite in (False, True):
        job = Job.start()
        resumed = Job.start()
        checkpoint = Checkpoint(str(directory / str(dist.get_rank())), 7)
        job.train(range(7))
        expected = collect_state(job)
        if dist.get_rank() == 0 and is_non_finite:
            job.model.module[0].weight.data[3, 3] = torch.nan
        if dist.get_rank() or is_non_finite:
            job.state.save(checkpoint, skip_collectives=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            resumed.state.load(checkpoint)
        assert len(caught) == (dist.get_rank() == 0)
        assert torch.equal(
            resumed.get_weights(), job.get_weights() if dist.get_rank() else expected[0]
        )
        resumed.train([7])
        assert resumed.finish().isfinite().all()
    return resumed.get_weights()


def load_foreign_states(_):
    job, other_job, rank = Job.start(), Job.start(), dist.get_rank()
    states = []
    for step in range(6):
        for training_job in (job, other_job):
            training_job.train([step])
        states.append(job.state.state_dict())
    saved, key = states[-1], f"rank{rank}"
    forked = Job.start().load((job.model.state_dict(), states[0], job.optimizer.state_dict()))
    forked.train(range(20, 25))

    def edit_state(change):
        change((result := copy.deepcopy(saved))[key])
        return result

    _, hook_state = create_hooked_model(create_mlp(WIDTH))
    for expected_message, wrong_state in {
        "different steps or runs: step 6 .* step 5": states[-2],
        "different steps or runs: step 6 .* step 6": other_job.state.state_dict(),
        "different runs: the shared weights": forked.state.state_dict(),
        "another model: 0.weight": Job.start(create_mlp(96)).state.state_dict(),
        "run without local_steps": hook_state.state_dict(),
        "Upgrade": saved | {"format": 5},
        "not vcllm-comm's state": None,
        "damaged": edit_state(lambda part: part.update(header=json.dumps({}))),
        "momentum is damaged": edit_state(
            lambda part: part["tensors"]["momentum/0.bias@0"].fill_(torch.nan)
        ),
    }.items():
        with pytest.raises(StateError, match=expected_message):
            job.state.load_state_dict(wrong_state if rank == 1 else saved)
    with pytest.raises(StateError, match="run with local_steps"):
        hook_state.load_state_dict(saved)
    assert torch.equal(job.finish(), other_job.finish())
    return job.get_weights()


def start_from_different_weights(_, local_steps):
    """Only weights that were loaded on rank 0 alone may replace the others'."""
    trained, rank = Job.start(), dist.get_rank()
    trained.train(range(8))
    weights = trained.finish()

    def start_job(loading_ranks, after_load=lambda job: None):
        job = Job.start(local_steps=local_steps)
        job.optimizer.param_groups[0]["lr"] = 0
        if rank in loading_ranks:
            job.model.load_state_dict(trained.model.state_dict())
            after_load(job)
        return job

    for job in (
        start_job([2]),
        start_job([1, 2]),
        start_job([0, 1], lambda job: job.model.module[0].bias.data.add_(rank)),
    ):
        before = job.get_weights()
        with pytest.raises(StateError, match=r"different weights: those on .*[12]\) are not"):
            job.train([0])
        assert torch.equal(job.get_weights(), before)
    if local_steps > 1:
        job, saved = Job.start(), trained.state.state_dict()
        with pytest.raises(StateError, match=r"loaded on .*\(rank 2\), and none on .*0, 1\)"):
            if rank == 2:
                job.state.load_state_dict(saved)
            else:
                job.train([0])
        job = start_job(
            [0, 1, 2],
            lambda job: rank and job.optimizer.load_state_dict(trained.optimizer.state_dict()),
        )
        with pytest.raises(StateError, match=r"optimizer's state was loaded on .*\(ranks 1, 2\)"):
            job.train([0])
    job = start_job([0])
    job.train([0])
    assert compute_snr_db(weights, job.finish()) == torch.inf
    return weights


CASES = {
    "dcp": (resume_through_dcp,),
    "lost files": (resume_without_one_machine,),
    "foreign state": (load_foreign_states,),
    "blank machines": (start_from_different_weights, 6),
    "blank machines, every step": (start_from_different_weights, 1),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("states")
    cases = {name: (case, directory / name, *rest) for name, (case, *rest) in CASES.items()}
    return CaseResults(cases, 3, (assign_machines, "abc"), timeout_seconds=30)


@pytest.mark.parametrize("case", CASES)
def test_on_three_machines(outcomes, case):
    assert all_equal(outcomes[case])
