"""Trains one small model through Trainer, Lightning or Accelerate, under each parallel method."""

import importlib
import os
import shutil
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import vcllm_comm
from helpers import flatten_tensors, gather_full_tensor, random_tensor
from support import releases

WIDTH = 96
BATCH_SIZE = 8
STEPS = 8
SAVE_STEP = 5
"""With LOCAL, a sync is in flight at the step that is saved."""
EVERY_STEP = {"bits": 2, "codec": "quant"}
LOCAL = EVERY_STEP | {"local_steps": 4}


@dataclass
class RunResult:
    """One rank's results from a training run."""

    weights: torch.Tensor
    stats: vcllm_comm.Stats
    logged: dict
    warning_messages: list = field(default_factory=list)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs):
        outputs = self.last(self.first(inputs).tanh())
        return {"loss": (outputs - inputs.roll(1, 1).tanh()).square().mean()}


def create_examples():
    return [
        {"inputs": row} for row in random_tensor(dist.get_world_size() * BATCH_SIZE * STEPS, WIDTH)
    ]


def create_tiny_llama():
    """Return a model that computes its loss, and its dataset."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    rows = torch.randint(2, 64, (192, 8))
    return model, [{"input_ids": row, "labels": row} for row in rows]


def gather_model_weights(model):
    return flatten_tensors(map(gather_full_tensor, model.parameters()))


def import_frameworks(*extra_modules):
    releases.import_release()
    for name in ("lightning", "peft", "transformers.models.llama.modeling_llama", *extra_modules):
        importlib.import_module(name)


def set_up_environment():
    """Load DeepSpeed, and set the environment variables that torchrun would set."""
    releases.load_release()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GROUP_RANK="0")
    os.environ.update(TORCHELASTIC_RUN_ID="test", OMP_NUM_THREADS="1")


def create_zero_config(options, stage=None):
    stage = stage or (0 if "local_steps" in options else 3 if "weight_bits" in options else 2)
    sizes = {"reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 0}
    return {
        "train_micro_batch_size_per_gpu": BATCH_SIZE,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage} | sizes,
    }


def enter_machine_directory(directory):
    """Change to a per-machine working directory, and return a relative output path."""
    name = os.environ["GROUP_RANK"].replace("0", str(dist.get_rank()))
    disk = Path(directory, f"disk{name}")
    disk.mkdir(parents=True, exist_ok=True)
    os.chdir(disk)
    return Path("out")


def copy_last_machine_disk():
    """Replace every machine's output directory with a copy of the last machine's."""
    dist.barrier()
    last_rank = dist.get_world_size() - 1
    if dist.get_rank() != last_rank:
        shutil.rmtree("out")
        shutil.copytree(f"../disk{last_rank}/out", "out", symlinks=True)
    dist.barrier()


def train_and_resume(train, directory, method, options):
    """Return an uninterrupted run, and runs resumed from all, one machine's and no rank files.

    Ranks that each hold only a shard of the model need a shared disk.
    """
    directory = Path(directory, f"{train.__name__}-{method}-{len(options)}")
    has_separate_disks = method == "ddp" or "local_steps" in options
    output_directory = enter_machine_directory(directory) if has_separate_disks else directory

    def remove_rank_files():
        dist.barrier()
        if has_separate_disks or dist.get_rank() == 0:
            for path in output_directory.rglob("vcllm_*.pt"):
                path.unlink()
        dist.barrier()

    runs = [train(output_directory, method, options, False)]
    for prepare in (
        dist.barrier,
        copy_last_machine_disk if has_separate_disks else None,
        remove_rank_files,
    ):
        if prepare is None:
            runs.append(None)
            continue
        prepare()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            runs.append(train(output_directory, method, options, True))
        runs[-1].warning_messages = [
            str(warning.message) for warning in caught if "continues" in str(warning.message)
        ]
    return runs


def reset_accelerate(method, options):
    """Return a context for creating an Accelerator, patched to allow FSDP2 without a GPU."""
    import accelerate
    from accelerate.state import AcceleratorState, GradientState
    from torch.distributed.device_mesh import init_device_mesh

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        del os.environ[name]
    original_init = AcceleratorState.__init__

    def init_with_fsdp(state, *args, **kwargs):
        original_init(state, *args, **kwargs)
        if method == "fsdp" and getattr(state, "fsdp_plugin", None) is None:
            state.distributed_type = accelerate.DistributedType.FSDP
            accelerate.PartialState().distributed_type = state.distributed_type
            state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=2, state_dict_type="SHARDED_STATE_DICT"
            )
            state.device_mesh = init_device_mesh(
                "cpu", get_mesh_shape(options), mesh_dim_names=("dp_replicate", "dp_shard_cp")
            )

    return mock.patch.object(AcceleratorState, "__init__", init_with_fsdp)


def get_mesh_shape(options):
    """`local_steps` needs replicas."""
    world_size = dist.get_world_size()
    return (world_size, 1) if "local_steps" in options else (1, world_size)


def shard_on_cpu_mesh(model, options):
    from torch.distributed.device_mesh import init_device_mesh

    from fsdp_helpers import shard_model

    names = ("replicas", "shards")
    return shard_model(
        model, mesh=init_device_mesh("cpu", get_mesh_shape(options), mesh_dim_names=names)
    )


def create_trainer(directory, method, options, model=None, data=None, **arguments):
    import transformers

    class Reporter(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            trainer.reported.update(logs)

    arguments = {"max_steps": STEPS, "save_steps": SAVE_STEP, "logging_steps": 2} | arguments
    with reset_accelerate(method, options):
        settings = transformers.TrainingArguments(
            directory,
            use_cpu=True,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=0.01,
            disable_tqdm=True,
            deepspeed={
                "deepspeed": create_zero_config(options),
                "zero2": create_zero_config(options, 2),
            }.get(method),
            **arguments,
        )
        model = model or Model()
        data = data or create_examples()
        model = shard_on_cpu_mesh(model, options) if method == "fsdp" else model
        trainer = transformers.Trainer(
            model, settings, train_dataset=data, eval_dataset=data[:16], callbacks=[Reporter()]
        )
    trainer.reported = {}
    trainer.compression = vcllm_comm.hf.CompressionCallback(**options)
    trainer.add_callback(trainer.compression)
    return trainer


def train_with_trainer(directory, method, options, is_resumed, **arguments):
    """A resumed run writes elsewhere, so its checkpoint cannot be found from `output_dir`."""
    trainer = create_trainer(directory / str(is_resumed), method, options, **arguments)
    trainer.train(f"{directory}/False/checkpoint-{SAVE_STEP}" if is_resumed else None)
    assert "vcllm/bits_per_value" in trainer.state.log_history[-1]
    return RunResult(
        gather_model_weights(trainer.model), trainer.compression.state.stats(), trainer.reported
    )


def create_lightning_module(method, options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def configure_model(self):
            if method == "fsdp" and not hasattr(self.model, "reshard"):
                shard_on_cpu_mesh(self.model, options)

        def training_step(self, _, index):
            inputs = random_tensor(
                BATCH_SIZE, WIDTH, seed=100 * self.global_step + self.global_rank
            )
            self.log("rank_metric", self.global_step + self.global_rank / 2, batch_size=1)
            return self.model(inputs)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

        def train_dataloader(self):
            return [0]

    return Module()


def create_lightning_trainer(directory, method, options, callbacks, steps=STEPS, **arguments):
    import lightning
    from lightning.pytorch import loggers, strategies

    class DeepSpeedOnCpu(strategies.DeepSpeedStrategy):
        """Lightning itself offers DeepSpeed only on a GPU."""

        def setup_environment(self):
            self.accelerator.setup_device(self.root_device)
            self.set_world_ranks()
            self._init_config_if_needed()

        def init_deepspeed(self):
            with mock.patch.object(type(self), "root_device", torch.device("cpu", 0)):
                super().init_deepspeed()

    strategy = {
        "ddp": lambda: "ddp",
        "fsdp": lambda: strategies.ModelParallelStrategy(dist.get_world_size(), 1),
        "deepspeed": lambda: DeepSpeedOnCpu(config=create_zero_config(options)),
    }[method]()
    return lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy,
        callbacks=callbacks,
        max_steps=steps,
        logger=loggers.CSVLogger(directory, flush_logs_every_n_steps=1),
        log_every_n_steps=2,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=directory,
        **arguments,
    )


def train_with_lightning(directory, method, options, is_resumed):
    from lightning.pytorch.callbacks import ModelCheckpoint

    compression = vcllm_comm.lightning.CompressionCallback(**options)
    saver = ModelCheckpoint(directory / str(is_resumed), "saved", every_n_epochs=SAVE_STEP)
    saver.dirpath = str(directory / str(is_resumed))  # Lightning would use rank 0's absolute path.
    trainer = create_lightning_trainer(directory, method, options, [compression, saver])
    module = create_lightning_module(method, options)
    logged = {}
    with mock.patch.object(
        trainer.logger, "log_metrics", lambda metrics, **_: logged.update(metrics)
    ):
        trainer.fit(module, ckpt_path=directory / "False/saved.ckpt" if is_resumed else None)
    return RunResult(gather_model_weights(module), compression.state.stats(), logged)


def train_with_accelerate(directory, method, options, is_resumed):
    import accelerate

    logged = {}

    class Tracker(accelerate.tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "memory", False, None

        def log(self, values, step=None):
            logged.update(values)

    with reset_accelerate(method, options):
        is_zero = method == "deepspeed"
        plugin = (
            accelerate.DeepSpeedPlugin(hf_ds_config=create_zero_config(options))
            if is_zero
            else None
        )
        accelerator = accelerate.Accelerator(
            cpu=not is_zero, deepspeed_plugin=plugin, log_with=Tracker()
        )
    accelerator.init_trackers("test")
    module = shard_on_cpu_mesh(Model(), options) if method == "fsdp" else Model()
    model, optimizer = accelerator.prepare(module, torch.optim.AdamW(module.parameters(), 0.01))
    state = vcllm_comm.accelerate.register(accelerator, model, **options)
    if is_resumed:
        accelerator.load_state(directory / "saved")
    for step in range(SAVE_STEP * is_resumed, STEPS):
        optimizer.zero_grad()
        accelerator.backward(
            model(random_tensor(BATCH_SIZE, WIDTH, seed=100 * step + dist.get_rank()))["loss"]
        )
        optimizer.step()
        accelerator.log({"step": step})
        if step + 1 == SAVE_STEP:
            accelerator.save_state(directory / "saved")
            if method == "ddp" and accelerator.is_main_process:
                accelerator.save_state(directory / "alone")
    accelerator.wait_for_everyone()
    return RunResult(gather_model_weights(module), state.stats(), logged)
