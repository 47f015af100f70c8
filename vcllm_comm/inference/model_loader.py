"""Builds a transformers model without materialising its large matrices."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..errors import ConfigError
from ..weights.safetensors_file import TensorEntry
from ..weights.selection import should_compress

# Matrices of other layers, such as a patch embedding's, stay unpacked. They may be at most this
# fraction of the model's values.
_MAX_UNPACKED_FRACTION = 0.1
_INDEX_FILE = "model.safetensors.index.json"
_SINGLE_WEIGHT_FILE = "model.safetensors"


class LoadedModel(NamedTuple):
    model: "transformers.PreTrainedModel"
    layers: dict[str, list[Any]]
    """The layers whose weight is still a placeholder, by its name in the files, in model order."""


def list_weight_files(directory: Path, available_files: Collection[str]) -> list[str]:
    """Return the names in `available_files` that `from_pretrained` would read."""
    if not (directory / "config.json").exists():
        raise ConfigError("it has no config.json, so it is not a Hugging Face model directory")
    if _SINGLE_WEIGHT_FILE in available_files:
        return [_SINGLE_WEIGHT_FILE]
    if not (directory / _INDEX_FILE).exists():
        raise ConfigError(f"it has neither {_SINGLE_WEIGHT_FILE} nor {_INDEX_FILE}")
    shards = sorted(set(json.loads((directory / _INDEX_FILE).read_bytes())["weight_map"].values()))
    if missing_shards := [shard for shard in shards if shard not in available_files]:
        raise ConfigError(f"its shard {missing_shards[0]} is missing")
    return shards


def build_model(
    directory: Path,
    entries: Mapping[str, TensorEntry],
    compressed_names: Collection[str],
    read_tensor: Callable[[str], torch.Tensor],
    model_class: type | None,
    dtype: torch.dtype | None,
    options: Mapping[str, Any],
) -> LoadedModel:
    """Load every tensor, except linear and embedding weights that are in `compressed_names`.

    transformers does the loading, so its renaming and tying apply. It receives a placeholder for
    each of `compressed_names`, which is afterwards identified by its address and strides.
    """
    config, meta_model = _create_meta_model(directory, model_class, options)
    float_dtypes = (entry.dtype for entry in entries.values() if entry.dtype)
    dtype = dtype or config.dtype or next(float_dtypes, torch.float32)
    # transformers keeps some layers in fp32, and a cast would materialise a placeholder.
    patterns = [pattern.replace("*", ".*") for pattern in meta_model._get_dtype_plan(dtype)]
    placeholders = {
        name: _create_placeholder(
            entries[name].shape,
            torch.float32 if any(re.search(pattern, name) for pattern in patterns) else dtype,
        )
        for name in compressed_names
    }
    names = {_get_view_key(tensor): name for name, tensor in placeholders.items()}
    tensors = {
        name: placeholders[name] if name in compressed_names else read_tensor(name)
        for name in entries
    }
    model = type(meta_model).from_pretrained(None, config=config, state_dict=tensors, dtype=dtype)

    layers: dict[str, list[nn.Module]] = defaultdict(list)
    for prefix, module in model.named_modules():
        named_tensors = [
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ]
        for attribute, tensor in named_tensors:
            name = names.get(_get_view_key(tensor))
            if name is not None and _can_be_lazy(module, attribute):
                layers[name].append(module)
            elif name is not None:
                tensor.data = read_tensor(name).to(tensor.dtype)
            elif tensor.is_floating_point() and tensor.isnan().any():
                raise ConfigError(
                    f"transformers converts {prefix}.{attribute} as it loads. Save the model with "
                    "save_original_format=False and pack that, or --exclude the tensor"
                )
    if set(model.parameters()) <= {
        layer.weight for tied_layers in layers.values() for layer in tied_layers
    }:
        # transformers reads a model's device and dtype from its first parameter, so one must exist.
        model.register_parameter("vcllm_anchor", nn.Parameter(torch.empty(0, dtype=dtype)))
    if model.can_generate() and (directory / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(directory)
    return LoadedModel(model.requires_grad_(False), dict(layers))


def _create_placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Return NaNs with overlapping strides: tiny storage, and any rearrangement is detectable."""
    strides = range(1, len(shape) + 1)
    size = sum(side * stride for side, stride in zip(shape, strides, strict=True))
    return torch.full((size,), math.nan, dtype=dtype).as_strided(shape, tuple(strides))


def _get_view_key(tensor: torch.Tensor) -> tuple[int, torch.Size, tuple[int, ...]]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _create_meta_model(
    directory: Path, model_class: Any, options: Mapping[str, Any]
) -> tuple[Any, Any]:
    """Return the configuration and a meta-device model, or raise if it cannot run packed."""
    try:
        config, unknown_options = transformers.AutoConfig.from_pretrained(
            directory, trust_remote_code=False, return_unused_kwargs=True, **options
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise ConfigError(f"transformers cannot read its config.json ({cause})") from error
    if unknown_options := set(unknown_options) & set(options):
        raise ConfigError(f"{min(unknown_options)} is not an option of {type(config).__name__}")
    name = (config.architectures or ["no architecture"])[0]
    model_class = model_class or getattr(transformers, name, None)
    if model_class is None:
        raise ConfigError(f"its config.json names {name}, a class that transformers lacks")
    with torch.device("meta"):
        is_auto = hasattr(model_class, "from_config")
        meta_model = (
            model_class.from_config(config) if is_auto else model_class._from_config(config)
        )
    _require_mostly_linear(meta_model)
    return config, meta_model


def _require_mostly_linear(model: nn.Module) -> None:
    unpacked_sizes = {
        f"{prefix}.{attribute}, of a {type(module).__name__},": tensor.numel()
        for prefix, module in model.named_modules()
        for attribute, tensor in module.named_parameters(recurse=False)
        if should_compress(attribute, tuple(tensor.shape), tensor.dtype, ())
        and not _can_be_lazy(module, attribute)
    }
    unpacked_fraction = sum(unpacked_sizes.values()) / sum(p.numel() for p in model.parameters())
    if unpacked_fraction > _MAX_UNPACKED_FRACTION:
        largest = max(unpacked_sizes, key=unpacked_sizes.__getitem__)
        raise ConfigError(
            f"{largest} is not a linear or embedding weight, and "
            f"such tensors are {unpacked_fraction:.0%} of this {type(model).__name__}"
        )


def _can_be_lazy(module: Any, attribute: str) -> bool:
    is_known = isinstance(module, nn.Linear | nn.Embedding | Conv1D)
    is_renormed = getattr(module, "max_norm", None) is not None
    return is_known and attribute == "weight" and module.weight.dim() == 2 and not is_renormed
