"""The default `bits` for an optimizer."""

from collections.abc import Collection

from ...config import DefaultBits
from ..discovery import find_optimizers

MUON_BITS = DefaultBits(5)
"""Muon orthogonalizes gradients, which amplifies noise in their smallest singular directions."""


def is_muon(optimizer: object) -> bool:
    return _is_muon_class(type(optimizer))


def has_muon(parameter_ids: Collection[int]) -> bool:
    """Whether a Muon optimizer updates any parameter in `parameter_ids`."""
    return bool(find_optimizers(parameter_ids, _is_muon_class))


def _is_muon_class(cls: type) -> bool:
    return any("muon" in base.__name__.lower() for base in cls.__mro__)
