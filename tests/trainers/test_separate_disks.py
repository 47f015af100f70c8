"""Trainers' checkpoints, evaluation and per-step collectives when machines share no disk."""

import os
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import vcllm_comm
from helpers import CaseResults, all_equal, flatten_tensors, random_tensor
from trainer_helpers import (
    BATCH_SIZE,
    EVERY_STEP,
    LOCAL,
    STEPS,
    WIDTH,
    Model,
    create_lightning_module,
    create_lightning_trainer,
    create_tiny_llama,
    create_trainer,
    enter_machine_directory,
    gather_model_weights,
    import_frameworks,
    reset_accelerate,
    set_up_environment,
)
from vcllm_comm.checkpoint import writer_election

WEIGHT_DELTAS = EVERY_STEP | {"bits": 3, "weight_bits": 2}


def load_saved_weights(directory):
    model = Model()
    safetensors.torch.load_model(model, f"{directory}/model.safetensors")
    return gather_model_weights(model)


def list_large_files(output_directory):
    return sorted(
        str(p.relative_to(output_directory))
        for p in output_directory.rglob("*")
        if p.stat().st_size > 20_000
    )


def count_collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def check_trainer_loads_best_checkpoint(output_directory, method):
    """The best step is neither the last nor just after a sync."""
    arguments = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 1}
    trainer = create_trainer(
        output_directory, method, LOCAL, load_best_model_at_end=True, **arguments
    )
    evaluated = {}

    def evaluate(**_):
        step = trainer.state.global_step
        evaluated[step] = gather_model_weights(trainer.model)
        return {"eval_loss": abs(step - 7)}

    trainer.evaluate = evaluate
    trainer.train()
    dist.barrier()
    assert [path.name for path in output_directory.iterdir()] == ["checkpoint-7"]
    assert all_equal(
        [
            gather_model_weights(trainer.model),
            load_saved_weights(output_directory / "checkpoint-7"),
            evaluated[7],
        ]
    )
    assert not torch.equal(evaluated[1], evaluated[7]) and not torch.equal(
        *map(evaluated.get, (7, 8))
    )
    return flatten_tensors(evaluated.values())


def check_trainer_saves_final_weights(output_directory, options):
    """Neither saving nor evaluating changes the run."""
    final_weights = []
    for arguments in ({"save_strategy": "no"}, {"save_steps": 1, "eval_strategy": "steps"}):
        model, rows = create_tiny_llama()
        trainer = create_trainer(
            output_directory, "ddp", options, model, rows, save_total_limit=2, **arguments
        )
        trainer.train()
        final_weights.append(gather_model_weights(model))
    dist.barrier()
    assert sorted(path.name for path in output_directory.iterdir()) == [
        "checkpoint-7",
        "checkpoint-8",
    ]
    final_weights.append(
        gather_model_weights(type(model).from_pretrained(output_directory / "checkpoint-8"))
    )
    assert all_equal(final_weights) and trainer.compression.state.stats().compression_ratio > 4
    return final_weights[0]


def check_trainer_saves_master_weights(output_directory):
    from deepspeed.utils import safe_get_full_fp32_param

    trainer = create_trainer(output_directory, "zero2", WEIGHT_DELTAS)
    trainer.train()
    masters = flatten_tensors(map(safe_get_full_fp32_param, trainer.model.parameters()))
    assert all_equal(
        [
            masters,
            gather_model_weights(trainer.model),
            load_saved_weights(output_directory / "checkpoint-8"),
        ]
    )
    return masters


def check_trainer_rejects_partial_resume(output_directory):
    create_trainer(output_directory, "ddp", LOCAL).train()
    dist.barrier()
    before = list_large_files(output_directory)
    has_files = dist.get_rank() == 2
    with pytest.raises(vcllm_comm.StateError, match=r"\(rank 2\), and none on .*0, 1\)\. Copy"):
        create_trainer(output_directory, "ddp", LOCAL).train(
            f"{output_directory}/checkpoint-5" if has_files else None
        )
    assert list_large_files(output_directory) == before
    if has_files:
        shutil.copy(
            output_directory / "checkpoint-8/vcllm_rank2.pt", output_directory / "checkpoint-5"
        )
    with pytest.raises(vcllm_comm.StateError, match=r"rank 2: .* is from step 8, and its"):
        create_trainer(output_directory, "ddp", LOCAL).train(f"{output_directory}/checkpoint-5")
    return random_tensor(1)


def check_trainer_collectives(output_directory, variant):
    import datasets
    import transformers
    import trl

    counts, batches = [], []

    class CollectiveCounter(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            counts.append(count_collectives())

    def train(callbacks):
        model, rows = create_tiny_llama()
        model.register_forward_pre_hook(
            lambda _, __, kwargs: batches.append(kwargs["input_ids"]), with_kwargs=True
        )
        data = datasets.Dataset.from_list(
            [{key: value.tolist() for key, value in row.items()} for row in rows]
        )
        settings = {"use_cpu": True, "max_steps": 4, "gradient_accumulation_steps": 2}
        settings |= {"per_device_train_batch_size": 2, "disable_tqdm": True, "save_strategy": "no"}
        with reset_accelerate("ddp", LOCAL):
            if variant == "TRL":
                arguments = trl.SFTConfig(
                    output_directory, bf16=False, logging_steps=100, **settings
                )
                trainer = trl.SFTTrainer(
                    model, arguments, train_dataset=data, processing_class=create_tokenizer()
                )
            else:
                data = data.to_iterable_dataset() if variant == "stream" else data
                trainer = transformers.Trainer(
                    model,
                    transformers.TrainingArguments(output_directory, **settings),
                    train_dataset=data,
                )
        for callback in callbacks:
            trainer.add_callback(callback)
        return trainer.train().training_loss, gather_model_weights(model)

    baseline_loss, _ = train([CollectiveCounter()])
    loss, weights = train([vcllm_comm.hf.CompressionCallback(**LOCAL), CollectiveCounter()])
    assert counts[3] > counts[1] and counts[-1] == counts[-3]
    assert torch.equal(*torch.stack(batches).chunk(2)) if batches else variant == "TRL"
    assert loss == pytest.approx(baseline_loss, rel=0.01)
    return weights


def create_tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({str(number): number for number in range(64)}, "0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="1", pad_token="0"
    )


def check_lightning_weight_averaging(output_directory, variant, is_compression_first):
    """The checkpoint's name contains a metric whose value differs by rank."""
    from lightning.pytorch import callbacks

    average = {
        "none": callbacks.Callback,
        "EMA": lambda: callbacks.EMAWeightAveraging(decay=0.7),
        "SWA": lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=3),
    }[variant]()
    compression = vcllm_comm.lightning.CompressionCallback(**LOCAL)
    saver = callbacks.ModelCheckpoint(output_directory, "{rank_metric}", save_last="link")
    saver.dirpath = str(output_directory)
    module = create_lightning_module("ddp", LOCAL)
    validated = []
    module.validation_step = lambda *_: validated.append(gather_model_weights(module))
    order = [compression, average] if is_compression_first else [average, compression]
    trainer = create_lightning_trainer(
        "logs", "ddp", LOCAL, [*order, saver], -1, max_epochs=STEPS - 1
    )
    trainer.fit(module, val_dataloaders=[0])
    dist.barrier()
    assert (
        len([*output_directory.glob("rank_metric*.ckpt")])
        == len([*output_directory.glob("*.vcllm")])
        == 1
    )
    saved = torch.load(output_directory / "last.ckpt", weights_only=False)
    last = (
        saved["callbacks"][average.state_key]["average_model_state"]
        if variant == "SWA"
        else saved["state_dict"]
    )
    assert torch.equal(flatten_tensors(last.values()), gather_model_weights(module))
    assert not torch.equal(validated[0], validated[-2])
    return flatten_tensors([*validated, gather_model_weights(module)])


def check_lightning_collectives(output_directory):
    from lightning.pytorch.callbacks import LambdaCallback

    counts = []
    module = create_lightning_module("ddp", LOCAL)
    count = LambdaCallback(on_train_batch_end=lambda *_: counts.append(count_collectives()))
    compression = vcllm_comm.lightning.CompressionCallback(**LOCAL)
    module.train_dataloader = lambda: [0] * STEPS
    create_lightning_trainer(output_directory, "ddp", LOCAL, [compression, count]).fit(module)
    assert len(counts) == STEPS and counts[1] == counts[-1]
    return gather_model_weights(module)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random_tensor(dist.get_world_size() * BATCH_SIZE * STEPS, WIDTH))


def check_accelerate_streaming_and_rotation(output_directory):
    import accelerate

    project = accelerate.utils.ProjectConfiguration(
        str(output_directory), automatic_checkpoint_naming=True, total_limit=2
    )
    with reset_accelerate("ddp", LOCAL):
        accelerator = accelerate.Accelerator(cpu=True, project_config=project)
    module = Model()
    loader = torch.utils.data.DataLoader(Stream(), BATCH_SIZE)
    model, optimizer, loader = accelerator.prepare(
        module, torch.optim.AdamW(module.parameters(), 0.01), loader
    )
    expected_batches = [*loader]
    vcllm_comm.accelerate.register(accelerator, model, **LOCAL)
    counts, saved = [], []
    for step, inputs in enumerate(loader):
        assert torch.equal(inputs, expected_batches[step])
        optimizer.zero_grad()
        accelerator.backward(model(inputs)["loss"])
        optimizer.step()
        counts.append(count_collectives())
        if step >= 5:
            directory = accelerator.save_state()
            dist.barrier()
            saved.append(load_saved_weights(directory))
    assert len(counts) == STEPS and counts[1] == counts[5]
    assert sorted(path.name for path in (output_directory / "checkpoints").iterdir()) == [
        "checkpoint_1",
        "checkpoint_2",
    ]
    project.automatic_checkpoint_naming = False
    if accelerator.is_main_process:
        with (
            mock.patch.object(writer_election, "_TIMEOUT_SECONDS", 0.1),
            pytest.raises(vcllm_comm.StateError, match="call it on every rank"),
        ):
            accelerator.save_state(output_directory / "alone")
    accelerator.wait_for_everyone()
    return flatten_tensors([*saved, gather_model_weights(module)])


def run_on_separate_disk(case, directory, *arguments):
    return case(enter_machine_directory(directory), *arguments)


CASES = {
    "best": (check_trainer_loads_best_checkpoint, "ddp"),
    "best, DeepSpeed": (check_trainer_loads_best_checkpoint, "deepspeed"),
    "last": (check_trainer_saves_final_weights, LOCAL),
    "last, every step": (check_trainer_saves_final_weights, EVERY_STEP),
    "last, weight_bits": (check_trainer_saves_master_weights,),
    "partial resume": (check_trainer_rejects_partial_resume,),
    **{
        f"collectives, {variant}": (check_trainer_collectives, variant)
        for variant in ("list", "stream", "TRL")
    },
    "collectives, Lightning": (check_lightning_collectives,),
    "Lightning": (check_lightning_weight_averaging, "none", True),
    **{
        f"{variant}, compression {'first' if is_first else 'last'}": (
            check_lightning_weight_averaging,
            variant,
            is_first,
        )
        for variant in ("EMA", "SWA")
        for is_first in (True, False)
    },
    "Accelerate": (check_accelerate_streaming_and_rotation,),
}


def set_up_two_machines():
    set_up_environment()
    os.environ["GROUP_RANK"] = "112"[dist.get_rank()]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The first machine has two ranks, which share its disk."""
    directory = tmp_path_factory.mktemp("disks")
    cases = {
        name: (run_on_separate_disk, case, Path(directory, name), *rest)
        for name, (case, *rest) in CASES.items()
    }
    return CaseResults(
        cases,
        3,
        (set_up_two_machines,),
        timeout_seconds=40,
        before_forking=partial(import_frameworks, "trl.trainer.sft_trainer"),
    )


@pytest.mark.parametrize("case", CASES)
def test_every_machine_has_the_global_weights(outcomes, case):
    assert all_equal(outcomes[case])
