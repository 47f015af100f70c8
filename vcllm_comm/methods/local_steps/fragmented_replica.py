"""A rank's replica as a list of fragments, each with its outer optimizer."""

from collections.abc import Iterator, Sequence

from ...config import Config
from ...exchange.plan import Tensors
from ...network.membership import Membership
from ..initial_weights import InitialWeights
from ..replica import Replica
from .averager import Averager
from .change_detector import EDITED, WeightChangeDetector
from .fragments import ParameterSlice, compute_fragment_count, partition_parameters
from .master_weights import MasterWeights
from .outer import OuterOptimizer, add_tensors, copy_tensors

# With a coordinator, fragments must not depend on the machine count, so they are sized for this.
_NOMINAL_MACHINE_COUNT = 4


class FragmentedReplica:
    """Reads and writes the local weights by fragment, on the training thread.

    Each of a machine's ranks handles its route's slices. Methods that write weights broadcast them
    within the machine, so all its ranks must call them.
    """

    def __init__(
        self, replica: Replica, config: Config, membership: Membership, averager: Averager
    ) -> None:
        self.replica = replica
        self.config = config
        self.membership = membership
        self.averager = averager
        specs = {spec.name: spec for spec in replica.get_specs()}
        # HSDP's shards differ in size, and every shard group needs the same fragment count.
        value_count = sum(p.numel() for p in replica.trained_parameters.values())
        if config.coordinator:
            machine_count = _NOMINAL_MACHINE_COUNT
        else:
            machine_count = membership.get_sync_group().machine_count
        self.fragment_count = compute_fragment_count(config, value_count, machine_count)
        self._fragments = partition_parameters(
            [*specs.values()], self.fragment_count, membership.route_count
        )
        device = averager.reducer.transport.device
        self.outer_optimizers = [
            OuterOptimizer(
                f"fragment{index}:",
                [slice_.to_spec(specs[slice_.name]) for slice_ in self.get_local_slices(index)],
                config,
                device,
            )
            for index in range(self.fragment_count)
        ]
        slice_counts = [len(outer.specs) for outer in self.outer_optimizers]
        self.change_detector = WeightChangeDetector(self.iterate_views, slice_counts, device)
        self.master_weights = MasterWeights(replica.trained_parameters)
        self.starting_weights = InitialWeights(replica)
        """Detects whether the script has loaded weights since the replicas were last equal."""

    def get_local_slices(self, index: int) -> list[ParameterSlice]:
        """Return this rank's slices of fragment `index`."""
        routes = self._fragments[index]
        route_index = self.membership.machine.replica_index
        return routes[route_index] if route_index < len(routes) else []

    def select_views(self, index: int, weights: Tensors) -> Tensors:
        """Return views of this rank's slices of fragment `index` in `weights`."""
        return {
            slice_.name: slice_.select_rows(weights[slice_.name])
            for slice_ in self.get_local_slices(index)
        }

    def iterate_views(self) -> Iterator[Tensors]:
        """Yield views of this rank's slices of the local weights, for each fragment."""
        for index in range(self.fragment_count):
            yield self.select_views(index, self._get_weights(index))

    def copy_fragment(self, index: int) -> Tensors:
        """Return a copy of this rank's slices of the local weights in fragment `index`."""
        views = self.select_views(index, self._get_weights(index))
        return self.outer_optimizers[index].copy_to_device(views)

    def get_global_weights(self) -> list[Tensors]:
        return [outer.global_weights for outer in self.outer_optimizers]

    def initialize_global_weights(self) -> None:
        """Copy the local weights to the global weights."""
        for outer, views in zip(self.outer_optimizers, self.iterate_views(), strict=True):
            copy_tensors(outer.global_weights, views)
        self.change_detector.reset_baseline()

    def set_weights(self, by_fragment: Sequence[Tensors]) -> None:
        """Set the local weights from each rank's slices, leaving master weights unchanged."""
        for index, slices in enumerate(by_fragment):
            weights = self._get_weights(index)
            copy_tensors(self.select_views(index, weights), slices)
            self.broadcast_fragment(index, weights)
            self.replica.on_weights_changed(weights)

    def set_weights_and_masters(self, by_fragment: Sequence[Tensors]) -> None:
        with self.master_weights.propagate_changes(self.replica.trained_parameters):
            self.set_weights(by_fragment)

    def apply_correction(self, index: int, correction: Tensors) -> None:
        """Add a sync's `correction` to fragment `index` of the local and master weights."""
        weights = self._get_weights(index)
        views = self.select_views(index, weights)
        edited_flags = self.change_detector.flags[index][EDITED].tolist()
        self.outer_optimizers[index].adjust_correction(correction, views, edited_flags)
        with self.master_weights.propagate_changes(weights):
            add_tensors(views, correction)
            self.broadcast_fragment(index, weights)
        self.replica.on_weights_changed(weights)
        self.change_detector.reset_baseline()

    def broadcast_fragment(self, index: int, weights: Tensors) -> None:
        """Broadcast each route's slices of `weights` from its rank to the machine's other ranks."""
        self.membership.machine.broadcast_from_each(
            [
                [slice_.select_rows(weights[slice_.name]) for slice_ in route]
                for route in self._fragments[index]
            ]
        )

    def _get_weights(self, index: int) -> Tensors:
        names = {slice_.name for route in self._fragments[index] for slice_ in route}
        return self.replica.get_weights(names)
