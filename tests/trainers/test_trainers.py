"""The Trainer and Lightning callbacks and the Accelerate call, on three machines."""

import gc
import importlib
import shutil
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import vcllm_comm
from helpers import CaseResults, all_equal, compute_snr_db
from trainer_helpers import (
    EVERY_STEP,
    LOCAL,
    SAVE_STEP,
    STEPS,
    Model,
    RunResult,
    create_lightning_module,
    create_lightning_trainer,
    create_tiny_llama,
    create_trainer,
    gather_model_weights,
    import_frameworks,
    set_up_environment,
    train_and_resume,
    train_with_accelerate,
    train_with_lightning,
    train_with_trainer,
)

WORLD_SIZE = 3
FRAMEWORKS = {
    "trainer": train_with_trainer,
    "lightning": train_with_lightning,
    "accelerate": train_with_accelerate,
}
MODES = {"every step": EVERY_STEP, "local": LOCAL}
RESUME_CASES = [*product(FRAMEWORKS, ["ddp", "fsdp", "deepspeed"], MODES)]
SECOND_RUN_CASES = [*product(["trainer", "lightning"], ["ddp", "fsdp", "deepspeed"], MODES)]


def train_with_peft(directory, method, options, is_resumed):
    import peft

    llama, data = create_tiny_llama()
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(llama, adapters)
    return train_with_trainer(directory, method, options, is_resumed, model=model, data=data)


def train_twice(directory, framework, method, options):
    """The second run reuses a Trainer, except under DeepSpeed, and never reuses Lightning's."""
    directory = Path(directory, f"twice-{framework}-{method}-{len(options)}")
    runs = []
    module = None if framework == "trainer" else create_lightning_module(method, options)
    # An earlier state that is still alive must not take part in the second run.
    gc.disable()
    for _ in range(2):
        if framework == "trainer":
            if module is None or method == "deepspeed":
                trainer = create_trainer(directory, method, options, module, save_strategy="no")
                module, compression = trainer.model, trainer.compression
            trainer.train()
        else:
            compression = vcllm_comm.lightning.CompressionCallback(**options)
            trainer = create_lightning_trainer(directory, method, options, [compression])
            trainer.fit(module)
        runs.append((gather_model_weights(module), compression.state, compression.state.stats()))
        if method == "deepspeed":
            (trainer.model_wrapped if framework == "trainer" else trainer.strategy.model).destroy()
    gc.enable()
    (before, first_state, first_stats), (after, second_state, _) = runs
    step_count = second_state.stats().steps
    if first_state is not second_state:
        step_count += first_state.stats().steps
    return before, after, step_count, first_stats.overall_ratio, second_state.stats().overall_ratio


def change_settings(directory):
    trainer = create_trainer(directory, "ddp", EVERY_STEP, save_strategy="no", max_steps=1)
    trainer.train()
    trainer.remove_callback(trainer.compression)
    trainer.add_callback(vcllm_comm.hf.CompressionCallback(bits=3))
    with pytest.raises(vcllm_comm.ConfigError, match=r"already with bits=2\.0, not 3\.0"):
        trainer.train()


def drop_local_steps(directory):
    first = create_trainer(directory, "ddp", LOCAL, save_strategy="no")
    first.train()
    before = first.compression.state.stats()
    second = create_trainer(directory, "ddp", EVERY_STEP, first.model, save_strategy="no")
    second.remove_callback(second.compression)
    second.train()
    after = first.compression.state.stats()
    return after.steps, after.bytes_sent - before.bytes_sent


def retry_failed_run(directory):
    trainer = create_trainer(directory, "ddp", EVERY_STEP, save_strategy="no", max_steps=1)
    with (
        mock.patch.object(trainer, "compute_loss", side_effect=KeyError),
        pytest.raises(KeyError),
    ):
        trainer.train()
    was_patched = "training_step" in vars(trainer)
    trainer.remove_callback(trainer.compression)
    trainer.add_callback(vcllm_comm.hf.CompressionCallback(**EVERY_STEP))
    trainer.train()
    return was_patched, "training_step" in vars(trainer)


def evaluate_after_zero3(directory):
    options = EVERY_STEP | {"weight_bits": 6}
    compression = vcllm_comm.lightning.CompressionCallback(**options)
    module = create_lightning_module("deepspeed", options)
    trainer = create_lightning_trainer(directory, "deepspeed", options, [compression], steps=2)
    trainer.fit(module)
    sent = compression.state.stats().bytes_sent
    module.test_step = lambda *_: module.model(torch.ones(1, 96))
    trainer.test(module, [0], verbose=False)
    return sent, compression.state.stats().bytes_sent - sent


def resume_from_corrupt_file(directory):
    directory = Path(directory, "damaged")
    train_with_trainer(directory, "ddp", EVERY_STEP, False)
    dist.barrier()
    saved = directory / f"False/checkpoint-{SAVE_STEP}"
    if dist.get_rank() == 0:
        shutil.copy(saved / "trainer_state.json", saved / "vcllm_rank1.pt")
    dist.barrier()
    with pytest.raises(vcllm_comm.StateError, match=r"rank 1: .*vcllm_rank1.pt is damaged.*delete"):
        train_with_trainer(directory, "ddp", EVERY_STEP, True)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    cases = {
        (framework, method, mode): (
            train_and_resume,
            FRAMEWORKS[framework],
            directory,
            method,
            MODES[mode],
        )
        for framework, method, mode in RESUME_CASES
    }
    cases["peft"] = (train_and_resume, train_with_peft, directory, "ddp", EVERY_STEP)
    cases |= {
        ("twice", framework, method, mode): (train_twice, directory, framework, method, MODES[mode])
        for framework, method, mode in SECOND_RUN_CASES
    }
    for case in (change_settings, drop_local_steps, retry_failed_run, resume_from_corrupt_file):
        cases[case.__name__] = (case, directory)
    # ZeRO-3 comes last, since it patches PyTorch for the rest of the process.
    cases["evaluate_after_zero3"] = (evaluate_after_zero3, directory)
    return CaseResults(
        cases,
        WORLD_SIZE,
        (set_up_environment,),
        timeout_seconds=40,
        before_forking=import_frameworks,
    )


def assert_compressed(run: RunResult):
    assert run.stats.steps == STEPS and run.stats.compression_ratio > 5


@pytest.mark.parametrize("case", [*RESUME_CASES, "peft"], ids=str)
def test_resume_is_bit_exact_and_warns_without_rank_files(outcomes, case):
    by_rank = outcomes[case]
    assert all_equal([uninterrupted.weights for uninterrupted, *_ in by_rank])
    for uninterrupted, resumed, _, stateless in by_rank:
        assert_compressed(uninterrupted)
        assert torch.equal(resumed.weights, uninterrupted.weights) and not resumed.warning_messages
        assert not torch.equal(stateless.weights, uninterrupted.weights)
        assert (
            len(stateless.warning_messages) == 1 and "is missing" in stateless.warning_messages[0]
        )


@pytest.mark.parametrize(
    "case", [case for case in RESUME_CASES if "ddp" in case or "local" in case], ids=str
)
def test_any_one_machines_files_resume_the_run(outcomes, case):
    uninterrupted_runs, _, copied_runs, _ = zip(*outcomes[case], strict=True)
    start = gather_model_weights(Model())
    assert all_equal([run.weights for run in copied_runs]) and not copied_runs[-1].warning_messages
    # Every machine resumes with one machine's pseudo-gradient, which the outer step amplifies.
    assert compute_snr_db(uninterrupted_runs[0].weights - start, copied_runs[0].weights - start) > 4


@pytest.mark.parametrize("case", RESUME_CASES, ids=str)
def test_metrics_reach_the_loggers(outcomes, case):
    logged = outcomes[case][0][0].logged
    assert 1.5 < logged["vcllm/bits_per_value"] < 4 and logged["vcllm/overall_ratio"] > 1.2
    assert 0 < logged["vcllm/relative_error"] < 1
    assert logged["vcllm/encode_seconds"] > 0 and logged["vcllm/decode_seconds"] > 0


@pytest.mark.parametrize("case", SECOND_RUN_CASES, ids=str)
def test_a_second_run_is_compressed_once(outcomes, case):
    before, after, steps, *ratios = zip(*outcomes["twice", *case], strict=True)
    assert all_equal(after) and not torch.equal(before[0], after[0])
    assert steps == (2 * STEPS,) * WORLD_SIZE and min(map(min, ratios)) > 1.2


def test_conflicting_settings_for_a_registered_model_are_rejected(outcomes):
    assert outcomes["change_settings"] == [None] * WORLD_SIZE


def test_corrupt_rank_file_raises_on_every_rank(outcomes):
    assert outcomes["resume_from_corrupt_file"] == [None] * WORLD_SIZE


def test_patches_of_a_failed_run_are_removed_by_the_next_run(outcomes):
    assert outcomes["retry_failed_run"] == [(True, False)] * WORLD_SIZE


def test_later_run_without_local_steps_does_not_sync(outcomes):
    assert outcomes["drop_local_steps"] == [(STEPS, 0)] * WORLD_SIZE


def test_lightning_evaluation_is_uncompressed_after_compressed_weight_gathers(outcomes):
    for sent_in_fit, sent_in_test in outcomes["evaluate_after_zero3"]:
        assert sent_in_fit > 0 and sent_in_test == 0


def test_callback_constructor_rejects_unknown_setting():
    for callback in (
        vcllm_comm.hf.CompressionCallback,
        vcllm_comm.lightning.CompressionCallback,
    ):
        with pytest.raises(vcllm_comm.ConfigError, match="Did you mean 'bits'"):
            callback(bit=2)


def test_single_process_trains_and_warns_that_nothing_is_compressed(tmp_path, caplog):
    import pytorch_lightning

    class Module(pytorch_lightning.LightningModule, Model):
        def training_step(self, batch):
            return Model.forward(self, batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    importlib.reload(vcllm_comm.lightning)
    callback = vcllm_comm.lightning.CompressionCallback()
    options = {"accelerator": "cpu", "max_steps": 2, "default_root_dir": tmp_path}
    trainer = pytorch_lightning.Trainer(callbacks=[callback], logger=False, **options)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(2, 96)))
    assert trainer.global_step == 2 and callback.state is None
    assert "compresses nothing, because this run has one process" in caplog.text
