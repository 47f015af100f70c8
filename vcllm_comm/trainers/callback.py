"""The base class of the Trainer and Lightning callbacks."""

from collections.abc import Mapping
from typing import Any, Self, Unpack

from ..config import Config
from ..keywords import Settings, document_settings
from ..methods.base import SyncMethod
from .integration import ModelFilter, TrainerIntegration


class BaseCallback:
    """Holds the settings, and the `TrainerIntegration` of the latest run."""

    @document_settings
    def __init__(self, **options: Unpack[Settings]) -> None:
        """Pass the callback in the trainer's `callbacks`.

        Args:
        """
        Config.from_dict(options)
        self._options: Mapping[str, Any] = options
        self._should_register: ModelFilter | None = None
        self._integration: TrainerIntegration | None = None

    @classmethod
    def create_filtered(cls, options: Mapping[str, Any], should_register: ModelFilter) -> Self:
        """`should_register` is passed to `TrainerIntegration`, and must be picklable."""
        callback = cls(**options)
        callback._should_register = should_register
        return callback

    @property
    def state(self) -> SyncMethod | None:
        """The result of `vcllm_comm.register`. It is None before training and with one process."""
        return self._integration.state if self._integration else None
