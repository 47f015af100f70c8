"""A pretrained causal language model, and its perplexity on a text."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import functional


def load_model_and_tokens(name: str, text: bytes) -> tuple[Any, torch.Tensor]:
    """Return the model `name` in fp32, and `text` as its tokens."""
    try:
        import transformers
    except ImportError as error:
        raise SystemExit("A pretrained model needs transformers: pip install '.[hf]'") from error
    transformers.utils.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {name} as a causal language model: {error}") from error
    return model, torch.tensor(tokenizer(text.decode(errors="replace"), verbose=False).input_ids)


def sample_windows(tokens: torch.Tensor, length: int, count: int) -> torch.Tensor:
    """Return `count` evenly spaced windows of `length` + 1 tokens. The extra one is a target."""
    if len(tokens) <= length:
        raise SystemExit(f"The text has {len(tokens)} tokens. Give more than {length}.")
    starts = torch.linspace(0, len(tokens) - length - 1, count).long()
    return tokens.unfold(0, length + 1, 1)[starts]


@torch.no_grad()
def compute_perplexity(
    compute_logits: Callable[[torch.Tensor], torch.Tensor], rows: Iterable[torch.Tensor]
) -> float:
    """`compute_logits` takes one window's inputs. If it returns fewer logits, they are the last."""
    losses = []
    for row in rows:
        logits = compute_logits(row[None, :-1])[0]
        losses.append(functional.cross_entropy(logits, row[-len(logits) :]).item())
    return math.exp(sum(losses) / len(losses))


def is_in_a_layer(name: str) -> bool:
    return any(part.isdigit() for part in name.split("."))
