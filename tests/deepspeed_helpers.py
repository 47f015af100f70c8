"""A small model under the real DeepSpeed. Its import is slow, so each process runs many cases."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

import vcllm_comm
from helpers import CaseResults, flatten_tensors, random_tensor
from support import releases

WIDTH = 97
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 10, "hysteresis": 1}}
UNSCALED_FP16 = {"fp16": {"enabled": True, "loss_scale": 1}}
"""The only fp16 configuration that DeepSpeed handles correctly without ZeRO."""
FP32_ACCUMULATION = {"data_types": {"grad_accum_dtype": "fp32"}}
ACCUMULATION = {"gradient_accumulation_steps": 2}
VIDEO = {"codec": "h264"}
"""Under `DeepSpeedResults`, a block that names no codec gets quant."""

_block_defaults = {}


def create_zero_config(stage, **options):
    defaults = {"reduce_bucket_size": 100_000}
    if stage == 3:
        defaults["stage3_param_persistence_threshold"] = 0
    return {"zero_optimization": {"stage": stage} | defaults | options}


class Model(nn.Module):
    """Odd sizes, so that shard boundaries fall inside rows."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(WIDTH, 131)
        self.middle = nn.Linear(131, 131)
        self.frozen = nn.Linear(131, 131).requires_grad_(False)
        self.last = nn.Linear(131, WIDTH)

    def forward(self, inputs, skip_middle=False):
        hidden = self.first(inputs).tanh()
        if not skip_middle:
            hidden = hidden + self.middle(hidden).tanh()
        outputs = self.last(hidden + self.frozen(hidden))
        return (outputs.float() - inputs.float().roll(1, 1).tanh()).square().mean()


def build_engine(settings, block=None, model=None, **arguments):
    """Enable the plugin if `block` is set. SGD exposes a wrong scale, which Adam would hide."""
    import deepspeed

    model = model or Model()
    settings = {
        "train_micro_batch_size_per_gpu": 32,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "gradient_clipping": 0,
    } | copy.deepcopy(settings)
    trainable = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    groups = [
        {"params": [p for name, p in trainable if name.endswith("bias") == is_bias]}
        for is_bias in (False, True)
    ]
    if "optimizer" in settings:
        arguments["model_parameters"] = groups
    else:
        arguments.setdefault("optimizer", torch.optim.SGD(groups, lr=1.0, momentum=0.5))
    if block is None:
        return deepspeed.initialize(model=model, config=settings, **arguments)[0]
    settings["vcllm"] = _block_defaults | block if isinstance(block, dict) else block
    return vcllm_comm.deepspeed.initialize(model=model, config=settings, **arguments)[0]


def create_batch(engine, index):
    inputs = random_tensor(32, WIDTH, seed=100 * index + dist.get_rank())
    return inputs.to(engine.device, engine.get_data_types()[0])


def train_engine(engine, steps, **options):
    """Train for `steps`, and return the last loss."""
    micro_batch_count = engine.gradient_accumulation_steps()
    for index in (
        micro_batch_count * step + micro for step in steps for micro in range(micro_batch_count)
    ):
        loss = engine(create_batch(engine, index), **options)
        engine.backward(loss)
        engine.step()
    return loss.item()


def gather_weights(engine):
    import deepspeed

    values = []
    for parameter in engine.module.parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            values.append(parameter.detach().clone())
    return flatten_tensors(values)


def get_residuals_by_name(engine):
    return engine.vcllm._reducer.residuals.state_dict()


def flatten_residuals(engine):
    return flatten_tensors(get_residuals_by_name(engine).values())


class DeepSpeedResults(CaseResults):
    def __init__(self, cases, world_size=2, release=None, **options):
        super().__init__(
            cases,
            world_size,
            (_load_deepspeed, release),
            before_forking=partial(releases.import_release, release),
            **options,
        )


def _load_deepspeed(release):
    deepspeed = releases.load_release(release)
    # Many CPUs have no fast fp16, but emulated fp16 is enough here.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    _block_defaults["codec"] = "quant"
