"""Language modelling on a text: a GPT from scratch, or a pretrained model fine-tuned."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from . import pretrained
from .gpt import GPT
from .training import Batch, Workload

CONTEXT = 64
SIZES = {"small": (128, 3, 12), "wide": (384, 4, 4)}
"""Width, layer count, and sequences per rank."""


def read_text(path: Path | None) -> bytes:
    """Return a file's bytes, or if `path` is None the language reference that ships with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics)).encode()
    try:
        return path.read_bytes()
    except OSError as error:
        raise SystemExit(f"Cannot read the text {path}: {error.strerror}.") from error


def create_gpt_workload(
    size: str, text: bytes, steps: int, device: torch.device, sequences: int | None = None
) -> Workload:
    width, layer_count, default_sequence_count = SIZES[size]
    model = GPT(width, layer_count, CONTEXT).to(device)
    return _create_workload(
        model,
        torch.tensor(list(text)),
        sequences or default_sequence_count,
        2e-3,
        steps,
        held_out_count=1024,
    )


def create_fine_tuning_workload(
    name: str, text: bytes, steps: int, device: torch.device, sequences: int | None = None
) -> Workload:
    model, tokens = pretrained.load_model_and_tokens(name, text)
    return _create_workload(
        _Pretrained(model).to(device), tokens, sequences or 2, 1e-4, steps, held_out_count=128
    )


def create_lora_workload(name: str, text: bytes, steps: int, rank: int) -> Workload:
    """LoRA on every linear layer but the head."""
    import peft

    model, tokens = pretrained.load_model_and_tokens(name, text)
    settings = peft.LoraConfig(r=rank, lora_alpha=16, target_modules="all-linear")
    adapted = _Pretrained(peft.get_peft_model(model, settings))
    return _create_workload(adapted, tokens, 2, 3e-4, steps, held_out_count=128)


def create_mixtral_workload(text: bytes, steps: int) -> Workload:
    """A byte-level Mixtral, which keeps each layer's experts in 3-D weights."""
    import transformers

    settings = transformers.MixtralConfig(
        vocab_size=256, hidden_size=128, intermediate_size=96, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=4, num_local_experts=8, num_experts_per_tok=2,
    )  # fmt: skip
    model = _Pretrained(transformers.MixtralForCausalLM(settings))
    return _create_workload(model, torch.tensor(list(text)), 12, 2e-3, steps, held_out_count=512)


class _Pretrained(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.model(tokens, use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _create_workload(
    model: nn.Module,
    tokens: torch.Tensor,
    sequence_count: int,
    learning_rate: float,
    steps: int,
    held_out_count: int,
) -> Workload:
    split = len(tokens) * 9 // 10
    if len(tokens) - split <= CONTEXT:
        raise SystemExit(f"The text has {len(tokens)} tokens. Give at least {10 * CONTEXT + 10}.")
    training = tokens[:split].unfold(0, CONTEXT + 1, 1)
    held_out = tokens[split:].unfold(0, CONTEXT + 1, CONTEXT)
    window_indices = torch.linspace(0, len(held_out) - 1, min(held_out_count, len(held_out))).long()

    def draw_batch(generator: torch.Generator) -> Batch:
        return _split_inputs_and_targets(
            training[torch.randint(len(training), (sequence_count,), generator=generator)]
        )

    return Workload(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), learning_rate, (0.9, 0.95), fused=True),
        draw_batch=draw_batch,
        held_out=[
            _split_inputs_and_targets(windows) for windows in held_out[window_indices].split(8)
        ],
        steps=steps,
        warm_up_steps=min(30, steps // 10),
        clip_norm=1.0,
    )


def _split_inputs_and_targets(windows: torch.Tensor) -> Batch:
    return windows[:, :-1], windows[:, 1:]
