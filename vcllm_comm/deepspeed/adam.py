"""The optimizer that `"type": "VcllmAdam"` selects in a DeepSpeed config."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .backend import CompressedBackend


class VcllmAdam(torch.optim.AdamW):
    """AdamW whose ranks exchange the compressed difference between local and shared momentum.

    The mean gradient follows from that difference, so the variance keeps adapting. 1-bit Adam
    compresses the momentum itself, and has to freeze the variance after an uncompressed warm-up.
    """

    def __init__(self, params: ParamsT, backend: CompressedBackend, **options: Any) -> None:
        options.setdefault("weight_decay", 0.0)  # As in 1-bit Adam.
        super().__init__(params, **options)
        self.comm_backend_handle = backend
        self._frozen_parameters = {
            p for group in self.param_groups for p in group["params"] if not p.requires_grad
        }
        self._residual: torch.Tensor | None = None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError("VcllmAdam takes no closure. Call engine.backward, then engine.step.")
        weighted_parameters = [
            (parameter, 1 - group["betas"][0])
            for group in self.param_groups
            for parameter in group["params"]
            if parameter not in self._frozen_parameters
        ]
        sizes = [parameter.numel() for parameter, _ in weighted_parameters]
        momentum_delta = weighted_parameters[0][0].new_zeros(sum(sizes))
        parts = [
            (parameter.grad, weight, part.view(parameter.shape))
            for (parameter, weight), part in zip(
                weighted_parameters, momentum_delta.split(sizes), strict=True
            )
            if parameter.grad is not None
        ]
        for gradient, weight, part in parts:
            torch.mul(gradient, weight, out=part)
        if self._residual is None:
            self._residual = torch.zeros_like(momentum_delta)
        backend = self.comm_backend_handle
        backend.compressed_allreduce(
            momentum_delta, self._residual, momentum_delta.new_empty(0), backend.rank
        )
        for gradient, weight, part in parts:
            torch.div(part, weight, out=gradient)
        super().step()
