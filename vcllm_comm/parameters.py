"""Helpers that the adapters share to list, check and describe a model's parameters."""

import logging
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from .compat.modules import strip_checkpoint_prefix, strip_compile_prefix
from .config import Config
from .errors import ConfigError
from .exchange.plan import TensorSpec, matches_any_pattern, select_compressed_specs

logger = logging.getLogger("vcllm_comm")


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")


def check_patterns(patterns: Sequence[str], names: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(matches_any_pattern(name, [pattern]) for name in names):
            example = f", such as {strip_checkpoint_prefix(names[0])!r}" if names else ""
            raise ConfigError(
                f"The exclude pattern {pattern!r} matches no parameter. It must match a whole "
                f"name{example}; use * for any run of characters."
            )


def check_model(model: nn.Module, config: Config) -> None:
    check_patterns(
        config.exclude, [strip_compile_prefix(name) for name, _ in model.named_parameters()]
    )


def unwrap_optimizer(
    optimizer: object, trained_parameters: Iterable[nn.Parameter]
) -> torch.optim.Optimizer:
    """Check and return the optimizer whose steps `local_steps` counts.

    Accelerate's and Lightning's optimizers wrap the real one, so they are unwrapped.
    """
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        raise ConfigError(
            "ZeroRedundancyOptimizer sends weights between ranks in every step. For local_steps, "
            "use a plain optimizer, or shard it inside each machine with HSDP."
        )
    wrapped = getattr(optimizer, "optimizer", None)
    if isinstance(wrapped, torch.optim.Optimizer):
        return unwrap_optimizer(wrapped, trained_parameters)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(
            f"local_steps counts an optimizer's steps, and optimizer is {type(optimizer).__name__}."
            " Pass optimizer=optimizer. If you have several, pass the one that steps last."
        )
    if {p for group in optimizer.param_groups for p in group["params"]}.isdisjoint(
        trained_parameters
    ):
        raise ConfigError(
            "The optimizer has none of this model's parameters. Make it from model.parameters(), "
            "and under FSDP after fully_shard."
        )
    return optimizer


def find_sparse_parameters(model: nn.Module) -> dict[torch.Tensor, str]:
    """Return the parameters that have sparse gradients, each with its module's name."""
    return {
        module.weight: name
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    }


def require_dense(model: nn.Module, framework_name: str) -> None:
    for parameter, name in find_sparse_parameters(model).items():
        if parameter.requires_grad:
            raise ConfigError(
                f"{name} has sparse gradients, which {framework_name} cannot take. "
                "Set sparse=False."
            )


def list_frozen_specs(model: nn.Module, trained_specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Return specs of parameters not in `trained_specs`. ZeRO-3 has full shapes in `ds_shape`."""
    names = {spec.name for spec in trained_specs}
    return [
        TensorSpec(strip_compile_prefix(name), tuple(getattr(p, "ds_shape", p.shape)), p.dtype)
        for name, p in model.named_parameters()
        if strip_compile_prefix(name) not in names
    ]


def describe_coverage(specs: Sequence[TensorSpec], config: Config) -> str:
    """Return the compressed and total value counts, as in `3 of 4`. Warn if the first is 0."""
    compressed_count = sum(spec.size for spec in select_compressed_specs(specs, config.exclude))
    if not compressed_count:
        logger.warning("Nothing is compressed: the parameters are excluded, too few, or float64.")
    return f"{compressed_count} of {sum(spec.size for spec in specs)}"
