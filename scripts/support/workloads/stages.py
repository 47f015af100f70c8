"""A language model split into pipeline stages: this package's GPT, or one of GPT-2's family."""

import copy
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from .gpt import GPT


class _Embedding(nn.Module):
    def __init__(self, tokens: nn.Embedding, positions: nn.Embedding) -> None:
        super().__init__()
        self.tokens, self.positions = tokens, positions

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]


def split_into_stages(model: Any, stage_count: int) -> list[nn.Sequential]:
    """Return `stage_count` stages. The first takes tokens, and the last returns logits."""
    if isinstance(model, GPT):
        first = _Embedding(model.token_embedding, model.position_embedding)
        blocks = list(model.blocks)
        last = [model.final_norm, model.head]
    elif body := getattr(model.model, "transformer", None):
        # Stages cannot share a weight, so the head gets a copy.
        first = _Embedding(body.wte, body.wpe)
        blocks = list(body.h)
        last = [body.ln_f, copy.deepcopy(model.model.lm_head)]
    else:
        raise SystemExit("This script can split only models of GPT-2's family, such as distilgpt2.")
    if stage_count > len(blocks):
        raise SystemExit(f"The model has {len(blocks)} blocks. Use that many ranks at most.")
    boundaries = [-(-len(blocks) * index // stage_count) for index in range(stage_count + 1)]
    stages = [blocks[start:end] for start, end in pairwise(boundaries)]
    stages[0].insert(0, first)
    stages[-1] += last
    return [nn.Sequential(*modules) for modules in stages]
