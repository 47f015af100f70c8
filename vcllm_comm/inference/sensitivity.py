"""Estimates how sensitive a language model is to each row and column of its matrices, without data.

The model runs on text that it samples itself and on random tokens. A weight error changes the
predictions by about the squared error, times the squared input and the squared output gradient of
that weight. That is the diagonal of the Fisher information, as K-FAC factors it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..errors import ConfigError
from ..weights import safetensors_file
from ..weights.bit_allocation import Sensitivity
from ..weights.safetensors_file import TensorEntry
from ..weights.selection import should_compress
from . import model_loader
from .lazy import AccessType
from .lazy_layers import install_lazy_weight

# Sampling reads the whole model for each token, so many short snippets are sampled in one batch.
_SNIPPET_COUNT = 48
_SNIPPET_TOKENS = 16
# Backward keeps every layer's activations, so it runs on one short window at a time.
_WINDOW_TOKENS = 128
_RANDOM_WINDOW_COUNT = 2
_BAND_VALUES = 1 << 22
# Real text may use channels and tokens that the sample does not. So `_CHANNEL_FLOOR` times the
# median is added to each channel's weight, and `_TOKEN_FLOOR` times the mean to each token's.
_CHANNEL_FLOOR = 0.1
_TOKEN_FLOOR = 0.15


def measure_sensitivities(
    directory: Path,
    device: torch.device,
    progress: Callable[[list[torch.Tensor]], Iterable[torch.Tensor]],
) -> dict[str, Sensitivity]:
    """Return each matrix's sensitivity by its name in the files, which are streamed in bands.

    Raise ConfigError, whose message is a lowercase clause, unless it is a causal language model.
    """
    model, layers = _load_streamed_model(directory, device)
    generator = torch.Generator().manual_seed(0)
    window_tokens = min(
        _WINDOW_TOKENS, getattr(model.config, "max_position_embeddings", _WINDOW_TOKENS)
    )
    vocabulary_size = model.get_input_embeddings().weight.shape[0]
    snippets = _sample_snippets(
        model, vocabulary_size, min(window_tokens, _SNIPPET_TOKENS), generator
    )
    windows = [
        *snippets.flatten().split(window_tokens),
        *_draw_random_tokens(vocabulary_size, (_RANDOM_WINDOW_COUNT, window_tokens), generator),
    ]
    head = model.get_output_embeddings()
    accumulators = {
        layer: _FisherAccumulator(layer, layer is head)
        for tied_layers in layers.values()
        for layer in tied_layers
    }
    for tokens in progress(windows):
        _backpropagate_fisher_noise(model, tokens.to(device), generator)
        for accumulator in accumulators.values():
            accumulator.end_window()

    embedding_and_head = [model.get_input_embeddings(), head]
    if getattr(model.config, "tie_word_embeddings", False) and set(embedding_and_head) <= set(
        accumulators
    ):
        # Files may store a tied matrix twice, and both copies must decode to equal values.
        layers = {
            name: embedding_and_head if set(tied_layers) <= set(embedding_and_head) else tied_layers
            for name, tied_layers in layers.items()
        }
    layer_sensitivities = {
        name: [accumulators[layer].compute_sensitivity() for layer in tied_layers]
        for name, tied_layers in layers.items()
    }
    sensitivities = {
        name: _merge_sensitivities([*filter(None, results)])
        for name, results in layer_sensitivities.items()
        if any(results)
    }
    if not all(
        weights.isfinite().all()
        for sensitivity in sensitivities.values()
        for weights in sensitivity
    ):
        raise ConfigError("its outputs or gradients are not finite")
    return sensitivities


def _load_streamed_model(directory: Path, device: torch.device) -> model_loader.LoadedModel:
    sources: dict[str, _FileSource] = {}
    entries_by_name: dict[str, TensorEntry] = {}
    for name in model_loader.list_weight_files(
        directory, [path.name for path in directory.iterdir()]
    ):
        with (directory / name).open("rb") as file:
            entries = safetensors_file.read_header(file)
        entries_by_name |= {entry.name: entry for entry in entries}
        sources |= {
            entry.name: _FileSource(directory / name, entry.name, entry.shape, device)
            for entry in entries
        }
    compressed_names = {
        name
        for name, entry in entries_by_name.items()
        if should_compress(name, entry.shape, entry.dtype, ())
    }
    loaded = model_loader.build_model(
        directory,
        entries_by_name,
        compressed_names,
        lambda name: sources[name].read_tensor(),
        None,
        torch.float32,
        {},
    )
    model = loaded.model
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    if not is_causal or model.main_input_name != "input_ids":
        raise ConfigError(f"a {type(model).__name__} is not a causal language model")
    for name, tied_layers in loaded.layers.items():
        for layer in tied_layers:
            install_lazy_weight([layer], sources[name], torch.float32, device)
    model.to(device)
    return loaded


@dataclass(frozen=True)
class _FileSource:
    path: Path
    name: str
    shape: tuple[int, ...]
    device: torch.device

    def read_tensor(self) -> torch.Tensor:
        return safe_open(self.path, "pt").get_tensor(self.name)

    def iterate_bands(
        self, access_type: AccessType, rows: Sequence[int] | None = None
    ) -> Iterator[tuple[int, torch.Tensor]]:
        band_rows = max(1, _BAND_VALUES // self.shape[1])
        for index, band in enumerate(self.read_tensor().split(band_rows)):
            yield index * band_rows, band.to(self.device)

    def move_to(self, device: torch.device) -> None:
        raise ConfigError("A model cannot change device while its sensitivity is measured.")


def _draw_random_tokens(
    vocabulary_size: int, shape: tuple[int, int], generator: torch.Generator
) -> torch.Tensor:
    """Draw token IDs: half uniform, and half Zipfian, as tokenizers list common tokens first."""
    uniform, selectors = torch.rand((2, *shape), generator=generator)
    tokens = torch.where(selectors < 0.5, uniform * vocabulary_size, vocabulary_size**uniform - 1)
    return tokens.long().clamp(max=vocabulary_size - 1)


@torch.no_grad()
def _sample_snippets(
    model: PreTrainedModel, vocabulary_size: int, length: int, generator: torch.Generator
) -> torch.Tensor:
    device = model.get_input_embeddings().weight.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        first_tokens = _draw_random_tokens(vocabulary_size, (_SNIPPET_COUNT, 1), generator).to(
            device
        )
        settings = type(model.generation_config)(
            do_sample=True, top_k=0, max_new_tokens=length - 1, pad_token_id=0
        )
        # Otherwise unset fields fall back to the model's, such as an EOS token or low temperature.
        model.generation_config = settings
        return model.generate(
            first_tokens, settings, attention_mask=torch.ones_like(first_tokens)
        ).cpu()


@torch.enable_grad()
def _backpropagate_fisher_noise(
    model: PreTrainedModel, tokens: torch.Tensor, generator: torch.Generator
) -> None:
    """Backpropagate noise whose covariance is the Fisher information of the predictions."""
    logits = model(tokens[None]).logits[0]
    probabilities = logits.detach().softmax(-1)
    signs = torch.randint(2, probabilities.shape, generator=generator, dtype=torch.int8)
    noise = probabilities.sqrt() * (2 * signs.to(probabilities) - 1)
    logits.backward(noise - probabilities * noise.sum(-1, keepdim=True))


class _FisherAccumulator:
    """Sums a layer's squared inputs and output gradients, each weighted by the other's mean."""

    def __init__(self, layer: nn.Module, is_head: bool) -> None:
        self._layer = layer
        self._is_head = is_head
        self._call_sums: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._window_sums: list[tuple[torch.Tensor, ...]] = []
        layer.register_forward_hook(self._register_gradient_hook)

    def end_window(self) -> None:
        if self._call_sums:
            sums = (
                torch.stack(call_sums).sum(0).cpu()
                for call_sums in zip(*self._call_sums, strict=True)
            )
            self._window_sums.append(tuple(sums))
        self._call_sums = []

    def compute_sensitivity(self) -> Sensitivity | None:
        """Return the layer's sensitivity, or None if it received no gradient.

        Windows are normalised and weighted equally, and the scale is their geometric mean, since
        one outlier token can give a window 100 times the usual gradient.
        """
        windows = [window for window in self._window_sums if window[1].any()]
        if not windows:
            return None
        inputs, outputs = (
            torch.stack(window_sums).double() for window_sums in zip(*windows, strict=True)
        )
        scale = outputs.mean(1).log().mean().exp()
        inputs, outputs = (
            (sums / sums.mean(1, keepdim=True)).mean(0) for sums in (inputs, outputs)
        )
        inputs = _add_channel_floor(inputs)
        outputs = scale * (outputs + _TOKEN_FLOOR if self._is_head else _add_channel_floor(outputs))
        has_inputs_first = isinstance(self._layer, nn.Embedding | Conv1D)
        return Sensitivity(inputs, outputs) if has_inputs_first else Sensitivity(outputs, inputs)

    def _register_gradient_hook(
        self, layer: nn.Module, arguments: tuple[torch.Tensor, ...], outputs: torch.Tensor
    ) -> torch.Tensor:
        if isinstance(layer, nn.Embedding):
            outputs = outputs.requires_grad_().clone()
        if outputs.requires_grad and (arguments or isinstance(layer, nn.Embedding)):
            outputs.register_hook(
                partial(self._accumulate_squares, [argument.detach() for argument in arguments[:1]])
            )
        return outputs

    def _accumulate_squares(self, inputs: Sequence[torch.Tensor], gradient: torch.Tensor) -> None:
        gradients = gradient.reshape(-1, gradient.shape[-1]).square()
        if isinstance(self._layer, nn.Embedding):
            # Weight all rows equally, since the sample covers few of the tokens and positions.
            row_count = self._layer.num_embeddings
            self._call_sums.append((gradient.new_ones(row_count), gradients.sum(0) / row_count))
            return
        squares = inputs[0].reshape(len(gradients), -1).square()
        self._call_sums.append((gradients.mean(1) @ squares, squares.mean(1) @ gradients))


def _add_channel_floor(weights: torch.Tensor) -> torch.Tensor:
    """Add `_CHANNEL_FLOOR` times the median nonzero weight. After a ReLU, most may be zero."""
    return weights + _CHANNEL_FLOOR * weights[weights > 0].nanmedian()


def _merge_sensitivities(parts: Sequence[Sensitivity]) -> Sensitivity:
    """Merge the sensitivities of a tied matrix, as the product of their sum's marginals."""
    rows = torch.stack([part.rows * part.columns.mean() for part in parts]).sum(0)
    columns = torch.stack([part.columns * part.rows.mean() for part in parts]).sum(0)
    return Sensitivity(rows.float(), (columns / columns.mean()).float())
