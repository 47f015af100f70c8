"""Splits optimizers' and schedulers' state dicts into JSON and blocks, and joins them again.

A value of any other class is omitted, so that no file needs unpickling. It is a setting rather
than progress, and keeps the value that it has in the run that loads.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..compat.dtensor import get_local_shard, get_shard_offset, is_sharded
from .state import Block

OPTIMIZER_TENSOR_TYPE = "optimizer"
_JSON_TYPES = (bool, int, float, str, type(None))


class IncompleteStateError(Exception):
    """The blocks do not cover a tensor of the state dict."""


def split_state_dicts(
    state_dicts: Sequence[Any], parameters: Mapping[str, Any]
) -> tuple[list[Any], list[Block]]:
    """Return a tree for each state dict, and blocks that are views of their tensors."""
    blocks: list[Block] = []
    sharded = {(p.shape, str(p.placements)): n for n, p in parameters.items() if is_sharded(p)}

    def build_tree(value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if type(value) in _JSON_TYPES:
            return value
        if type(value) in (list, tuple):
            return {
                type(value).__name__: [build_tree(v, f"{path}.{i}") for i, v in enumerate(value)]
            }
        if type(value) in (dict, OrderedDict, defaultdict) and {*map(type, value)} <= {int, str}:
            return {"dict": [[key, build_tree(v, f"{path}.{key}")] for key, v in value.items()]}
        if not issubclass(type(value), torch.Tensor):
            return {"kept": None}
        dense = get_local_shard(value).to_dense()
        blocks.append(Block(OPTIMIZER_TENSOR_TYPE, path, get_shard_offset(value), dense))
        parameter_name = (
            sharded.get((value.shape, str(value.placements))) if is_sharded(value) else None
        )
        return {
            "tensor": [path, [*value.shape], parameter_name, value.is_sparse and value.sparse_dim()]
        }

    return [
        build_tree(state_dict, str(index)) for index, state_dict in enumerate(state_dicts)
    ], blocks


def join_state_dict(
    tree: Any,
    current: Any,
    blocks: Mapping[str, Sequence[Block]],
    parameters: Mapping[str, Any],
    has_offsets: bool,
) -> Any:
    """Rebuild a state dict, sharded as the `parameters` and the `current` state dict are.

    Without `has_offsets`, each block is taken to be this rank's local shard.
    """
    by_shape = {tuple(parameter.shape): parameter for parameter in parameters.values()}

    def build_value(node: Any, current_value: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((node_type, content),) = node.items()
        if node_type == "kept":
            return current_value
        if node_type == "dict":
            current_items = current_value if isinstance(current_value, Mapping) else {}
            return {key: build_value(child, current_items.get(key)) for key, child in content}
        if node_type != "tensor":
            items = (
                dict(enumerate(current_value)) if isinstance(current_value, list | tuple) else {}
            )
            children = [build_value(child, items.get(index)) for index, child in enumerate(content)]
            return tuple(children) if node_type == "tuple" else children
        path, shape, parameter_name, sparse_dim = content
        if not (sources := blocks.get(path)):
            raise IncompleteStateError
        template = (
            current_value
            if is_sharded(current_value)
            else parameters.get(parameter_name, by_shape.get(tuple(shape)))
        )
        dtype = sources[0].values.dtype
        tensor = (
            torch.empty_like(template, dtype=dtype)
            if is_sharded(template)
            else torch.empty(shape, dtype=dtype)
        )
        target = Block(
            OPTIMIZER_TENSOR_TYPE,
            path,
            get_shard_offset(tensor) if has_offsets else (),
            get_local_shard(tensor),
        )
        if not target.copy_from(sources):
            raise IncompleteStateError
        return tensor.to_sparse(sparse_dim) if sparse_dim else tensor

    return build_value(tree, current)
