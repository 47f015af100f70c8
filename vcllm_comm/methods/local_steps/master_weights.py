"""Applies syncs to an optimizer's master weights too. Otherwise its next step would undo them."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim.optimizer import Optimizer

from ...compat.dtensor import get_local_shard
from ...errors import ConfigError
from ..discovery import watch_optimizer_steps

_SAMPLE_COUNT = 32
_MAX_SEARCH_DEPTH = 6

_Candidate = tuple[int | None, torch.Tensor]
"""The id of the parameter that is a tensor's key in an optimizer, if any, and that tensor."""
_MasterPair = tuple[torch.Tensor, torch.Tensor]
"""A master copy, and the weights that it belongs to."""


class MasterWeights:
    """Identifies master weights by their values, since no optimizer declares them."""

    def __init__(self, trained: Mapping[str, nn.Parameter]) -> None:
        self._trained = trained
        self._has_masters: weakref.WeakKeyDictionary[Optimizer, bool | None] = (
            weakref.WeakKeyDictionary()
        )
        """For each known optimizer, whether it has master weights, or None if undetermined."""
        self._latest_pairs: dict[int, _MasterPair] = {}
        self.close: Callable[[], object] = lambda: None

    def watch_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """Watch `optimizers` and any other that steps the weights, since a script passes one."""
        self._has_masters.update(dict.fromkeys(optimizers))
        self.close()
        self.close = watch_optimizer_steps(self, MasterWeights._inspect_optimizer)

    @contextmanager
    def propagate_changes(self, names: Collection[str]) -> Iterator[None]:
        """Add any change that the block makes to the named parameters to their master weights."""
        optimizers = [
            optimizer
            for optimizer, has_masters in self._has_masters.items()
            if has_masters is not False
        ]
        pairs = self._match_masters(self._find_candidates(optimizers), names) if optimizers else []
        for master, weights in pairs:
            master.sub_(weights.to(master.device).view_as(master))
        yield
        for master, weights in pairs:
            master.add_(weights.to(master.device).view_as(master))

    def copy_from_weights(self) -> None:
        """Overwrite the masters that were last matched. Their values may no longer match."""
        for master, weights in self._latest_pairs.values():
            master.copy_(weights.view_as(master))

    def _inspect_optimizer(self, optimizer: Optimizer) -> None:
        if self._has_masters.get(optimizer) is None:
            self._has_masters[optimizer] = self._detect_masters(optimizer)

    def _detect_masters(self, optimizer: Optimizer) -> bool | None:
        """Call it after a step, since most optimizers create master weights in their first one."""
        trained_ids = {id(p) for p in self._trained.values()}
        groups = [
            [get_local_shard(p) for p in group["params"] if id(p) in trained_ids]
            for group in optimizer.param_groups
        ]
        if not any(groups):
            return False
        candidates = self._find_candidates([optimizer])
        if self._match_masters(candidates, self._trained):
            return True
        for first_weights in (group[0] for group in groups if group):
            size = first_weights.numel()
            buffers = (
                tensor for _, tensor in candidates if tensor.dim() == 1 and len(tensor) > size
            )
            if any(_is_copy(buffer[:size], first_weights) for buffer in buffers):
                raise ConfigError(
                    "The optimizer keeps its master weights in one flat buffer, so its next step "
                    "would undo each sync. For local_steps, use one with a master copy for each "
                    "parameter, or fp32 weights with autocast."
                )
        # All-zero weights are indistinguishable from an optimizer's moments.
        return False if any(weights.any() for group in groups for weights in group) else None

    def _find_candidates(self, optimizers: list[Optimizer]) -> list[_Candidate]:
        """The result is not cached, since loading an optimizer's state replaces its tensors."""
        weight_addresses = {get_local_shard(p).data_ptr() for p in self._trained.values()}
        candidates: dict[int, _Candidate] = {}
        for parameter_id, tensor in _find_tensors(optimizers, None, _MAX_SEARCH_DEPTH):
            values = get_local_shard(tensor)
            is_dense = type(values) is torch.Tensor and values.layout == torch.strided
            if (
                is_dense
                and values.is_floating_point()
                and values.data_ptr() not in weight_addresses
            ):
                candidates.setdefault(values.data_ptr(), (parameter_id, values))
        return [*candidates.values()]

    def _match_masters(
        self, candidates: list[_Candidate], names: Collection[str]
    ) -> list[_MasterPair]:
        """Pair the named weights with their copies. Equal weights take unkeyed copies in order."""
        if not candidates:
            return []
        trained_ids = {id(p) for p in self._trained.values()}
        all_weights = [get_local_shard(p) for p in self._trained.values()]
        sizes = {weights.numel() for weights in all_weights}
        candidates = [(key, tensor) for key, tensor in candidates if tensor.numel() in sizes]
        dtypes = {weights.real.dtype for weights in all_weights}
        narrowest_dtype = min(dtypes, key=lambda dtype: dtype.itemsize)
        tensors = [*all_weights, *(tensor for _, tensor in candidates)]
        samples = _sample_values(tensors, narrowest_dtype)
        by_signature = defaultdict(list)
        for (key, tensor), sample in zip(candidates, samples[len(all_weights) :], strict=True):
            by_signature[key if key in trained_ids else None, tensor.numel(), sample].append(tensor)
        pairs: list[_MasterPair] = []
        for (name, parameter), weights, sample in zip(
            self._trained.items(), all_weights, samples, strict=False
        ):
            copies = by_signature[id(parameter), weights.numel(), sample]
            unkeyed_copies = by_signature[None, weights.numel(), sample]
            if not copies and unkeyed_copies:
                copies = [unkeyed_copies.pop(0)]
            if name in names:
                pairs += [(copy, weights) for copy in copies if _is_copy(copy, weights)]
        self._latest_pairs |= {weights.data_ptr(): (master, weights) for master, weights in pairs}
        return pairs


def _find_tensors(node: object, parameter_id: int | None, depth: int) -> Iterator[_Candidate]:
    if isinstance(node, torch.Tensor):
        yield parameter_id, node
    elif depth and isinstance(node, Mapping):
        for key, value in node.items():
            is_parameter = isinstance(key, torch.Tensor)
            yield from _find_tensors(value, id(key) if is_parameter else parameter_id, depth - 1)
    elif depth and isinstance(node, list | tuple):
        for value in node:
            yield from _find_tensors(value, parameter_id, depth - 1)
    elif isinstance(node, Optimizer):
        yield from _find_tensors(vars(node), parameter_id, depth)


def _sample_values(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[tuple[float, ...]]:
    """Return about `_SAMPLE_COUNT` values of each tensor as `dtype`, with one copy to the host."""
    samples = [t.reshape(-1)[:: max(1, t.numel() // _SAMPLE_COUNT)] for t in tensors]
    joined = torch.cat([sample.real.to(samples[0].device, dtype) for sample in samples]).cpu()
    return [tuple(sample.tolist()) for sample in joined.split([*map(len, samples)])]


def _is_copy(tensor: torch.Tensor, weights: torch.Tensor) -> bool:
    return torch.equal(tensor.to(weights).reshape(weights.shape), weights) and bool(weights.any())
