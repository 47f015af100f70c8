"""The interface through which the collectives use error-feedback residuals."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from ..kernels.batch import Feedback
from .plan import Tensors, TileRef
from .tile_group import TileGroup


class Residuals(Protocol):
    @property
    def may_have_unowned_residuals(self) -> bool: ...

    def open_feedback(
        self, group: TileGroup, weight: float
    ) -> AbstractContextManager[Feedback]: ...

    def release(self, tiles: Iterable[TileRef], tensors: Tensors, rank_count: int) -> None: ...

    def release_all(self, tensors: Tensors, rank_count: int) -> None: ...

    def compute_norms(self) -> dict[str, float]: ...
