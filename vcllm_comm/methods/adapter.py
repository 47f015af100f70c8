"""`Adapter`: the interface through which a `SyncMethod` uses a training framework."""

from collections.abc import Callable
from typing import Any, Protocol

from ..config import Config
from ..network.machine_group import MachineGroup
from ..network.transport import Transport
from .base import SyncMethod
from .local_steps.step_counter import StepCounter
from .replica import Replica


class Adapter(Protocol):
    handle: Any
    """The wrapper or module under which `get_state` looks up the model's state."""

    @property
    def has_custom_reduction(self) -> bool:
        """Whether a hook or a custom collective already replaces the framework's reduction."""

    def create_transport(self) -> Transport:
        """Return a transport among the ranks that average their gradients."""

    def compress_gradients(self, config: Config, transport: Transport) -> SyncMethod:
        """Create a state that compresses each step's gradients. Every rank must call this."""

    def create_replica(self, config: Config) -> Replica:
        """Describe what the optimizer updates, or raise if `local_steps` is unsupported."""

    def reduce_within_machine(
        self, machine: MachineGroup, step_counter: StepCounter
    ) -> Callable[[], None]:
        """Average gradients only within `machine`, and report backward passes to `step_counter`.

        Return a function that removes the hooks.
        """
