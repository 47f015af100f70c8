"""`load_packed`: a transformers model that computes directly from a packed file's matrices."""

import copy
import io
import logging
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ..compat import private
from ..compat.patching import get_instance_patches
from ..errors import ConfigError, PacketError
from ..weights import safetensors_file
from ..weights.archive import Archive, ArchivePart
from ..weights.safetensors_file import TensorEntry
from . import model_loader
from .compressed_tensor import CompressedTensor
from .lazy import LazyWeight
from .lazy_layers import install_lazy_weight
from .store import PackedSource, WeightStore

logger = logging.getLogger("vcllm_comm")

# A model's settings and tokenizer are in files with these suffixes.
_METADATA_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm")


def load_packed(
    path: str | os.PathLike[str],
    device: torch.device | str = "cpu",
    *,
    dtype: torch.dtype | None = None,
    model_class: type | None = None,
    **options: Any,
) -> Any:
    """Load a model from `vcllm-comm pack`, and keep its matrices compressed in memory.

    The model is frozen and in evaluation mode. PEFT can add adapters to train.

    Args:
        path: A packed Hugging Face model directory.
        device: The device that stores the weights and computes.
        dtype: The dtype to compute in. By default, that of the model's config.json.
        model_class: A transformers class, Auto or not. By default, the one in config.json.
        **options: Changes to the configuration, such as `attn_implementation`.

    Raises:
        PacketError: If the file is corrupt.
        ConfigError: If the model, or a layer that it names, cannot run packed.
    """
    private.require_names("packed models")
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ConfigError(f"dtype must be torch.float32, bfloat16 or float16, not {dtype!r}.")
    device = torch.empty(0, device=device).device
    with Archive(Path(path)) as archive, _extract_metadata_files(archive) as directory:
        try:
            files = model_loader.list_weight_files(directory, [*map(str, archive.files)])
            tensors = _index_tensors(archive, files)
            model, layers = model_loader.build_model(
                directory,
                {name: entry for name, (entry, _) in tensors.items()},
                {name for name, (_, part) in tensors.items() if part.is_compressed},
                lambda name: _read_tensor(archive, *tensors[name]),
                model_class,
                dtype,
                options,
            )
        except ConfigError as error:
            raise ConfigError(
                f"Cannot run {path} packed: {error}. `vcllm-comm unpack` restores its files."
            ) from error.__cause__
        matrices = {name: _read_compressed_tensor(archive, *tensors[name]) for name in layers}
        archive.verify_unread_parts()
        model.packed_checksum = archive.compute_checksum()

    table_names = {
        name
        for name, tied_layers in layers.items()
        if any(_is_embedding_or_head(model, layer) for layer in tied_layers)
    }
    store = WeightStore(matrices, table_names, device)
    with archive.add_path_to_errors():
        store.verify_fingerprints()
    for name, tied_layers in layers.items():
        source = PackedSource(store, name, matrices[name].shape)
        install_lazy_weight(tied_layers, source, tied_layers[0].weight.dtype, device)
    _finalize_model(model, device, store)
    return model


def load_tokenizer(path: str | os.PathLike[str], **options: Any) -> Any:
    """Load the tokenizer that was packed with a model.

    Args:
        path: A packed Hugging Face model directory.
        **options: As for `AutoTokenizer.from_pretrained`.
    """
    with Archive(Path(path)) as archive, _extract_metadata_files(archive) as directory:
        if not any(path.name.startswith(("tokenizer", "vocab")) for path in directory.iterdir()):
            raise ConfigError(
                f"{path} contains no tokenizer. Save one in the model's directory, and pack again."
            )
        return transformers.AutoTokenizer.from_pretrained(directory, **options)


@contextmanager
def _extract_metadata_files(archive: Archive) -> Iterator[Path]:
    """Yield a temporary directory with the model's configuration and tokenizer files."""
    with tempfile.TemporaryDirectory() as directory:
        for name, parts in archive.files.items():
            if archive.is_directory and len(name.parts) == 1 and name.suffix in _METADATA_SUFFIXES:
                Path(directory, name).write_bytes(b"".join(map(archive.read_stored_bytes, parts)))
        yield Path(directory)


def _index_tensors(
    archive: Archive, files: list[str]
) -> dict[str, tuple[TensorEntry, ArchivePart]]:
    tensors: dict[str, tuple[TensorEntry, ArchivePart]] = {}
    for name, (header, *parts) in archive.files.items():
        if str(name) in files:
            data = archive.read_stored_bytes(header)
            with archive.convert_read_errors():
                pairs = zip(safetensors_file.read_header(io.BytesIO(data)), parts, strict=True)
                tensors |= {entry.name: (entry, part) for entry, part in pairs}
    return tensors


def _read_tensor(archive: Archive, entry: TensorEntry, part: ArchivePart) -> torch.Tensor:
    data = bytearray().join(archive.iterate_unpacked_chunks(part, torch.device("cpu")))
    with archive.convert_read_errors():
        return entry.create_tensor(data)


def _read_compressed_tensor(
    archive: Archive, entry: TensorEntry, part: ArchivePart
) -> CompressedTensor:
    data = archive.read_stored_bytes(part)
    with archive.add_path_to_errors():
        matrix = CompressedTensor.from_bytes(data, math.prod(entry.shape))
        if (matrix.shape, matrix.dtype) != (entry.shape, entry.dtype):
            raise PacketError(f"{entry.name} does not have the shape in its header. Pack it again.")
    return matrix


def _is_embedding_or_head(model: "transformers.PreTrainedModel", layer: nn.Module) -> bool:
    """Whether `layer` is an embedding or the output head, which are large and decoded in bands."""
    return isinstance(layer, nn.Embedding) or layer is model.get_output_embeddings()


def _tie_weights(model: "transformers.PreTrainedModel", *args: Any, **kwargs: Any) -> None:
    """Skip tying for a packed embedding: it is tied already, and is not a parameter."""
    if not isinstance(getattr(model.get_input_embeddings(), "weight", None), LazyWeight):
        type(model).tie_weights(model, *args, **kwargs)


def _save_pretrained(model: "transformers.PreTrainedModel", *args: Any, **kwargs: Any) -> Any:
    """Save an unpacked copy, so that `model` stays packed."""
    return type(model).save_pretrained(copy.deepcopy(model), *args, **kwargs)


def _finalize_model(
    model: "transformers.PreTrainedModel", device: torch.device, store: WeightStore
) -> None:
    model.to(device)
    # A deep copy rebinds these partials to the copy, which it would not do for a wrapper.
    patches = get_instance_patches(model)
    patches.set_attribute(model, "tie_weights", partial(_tie_weights, model))
    patches.set_attribute(model, "save_pretrained", partial(_save_pretrained, model))
    if model.can_generate():
        # With a static cache, `generate` would automatically compile the model and its decoding.
        model.generation_config.disable_compile = True
    model.name_or_path = model.config.name_or_path = ""
    if legacy_count := store.count_legacy_matrices():
        logger.warning(
            "%d matrices were packed in an older format, which is decoded slowly on the CPU, a "
            "full matrix at a time. Pack the original model again to save time and memory.",
            legacy_count,
        )
