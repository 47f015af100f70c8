"""Checks that replicas start equal, and that untrained weights never overwrite loaded ones."""

import logging
from collections.abc import Sequence

from ..checkpoint.consistency import COPY_ADVICE, Report, describe_machines
from ..errors import StateError
from ..network.transport import Transport
from ..network.validation import compute_checksums, compute_digest, find_differing_tensors
from .replica import Replica

logger = logging.getLogger("vcllm_comm")


class InitialWeights:
    """Records a replica's checksum, to detect later whether the script has loaded weights."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._initial_checksum = self._compute_checksum()

    def create_report(self, has_moments: bool = False) -> Report:
        """`has_moments` is whether the optimizer has state before the run's first step."""
        checksum = self._compute_checksum()
        return {
            "weights": checksum,
            "was_changed": checksum != self._initial_checksum,
            "has_moments": has_moments,
        }

    def reconcile_weights(self, reports: Sequence[Report], transport: Transport) -> None:
        """Broadcast weights loaded only on the first replica. Raise on any other mismatch."""
        first_report_by_shard = {report["shard"]: report for report in reversed(reports)}
        loaded_reports = [report for report in reports if report["has_moments"]]
        # DDP's constructor has already overwritten those ranks' loaded weights with rank 0's.
        if loaded_reports and not reports[0]["has_moments"]:
            raise StateError(
                f"An optimizer's state was loaded on {describe_machines(loaded_reports)}, and none "
                f"on {describe_machines(reports[:1])}, whose weights would replace the trained "
                f"ones. {COPY_ADVICE}"
            )
        mismatched_reports = [
            r for r in reports if r["weights"] != first_report_by_shard[r["shard"]]["weights"]
        ]
        if not mismatched_reports:
            return
        was_first_loaded = any(first["was_changed"] for first in first_report_by_shard.values())
        if not was_first_loaded or any(report["was_changed"] for report in mismatched_reports):
            raise StateError(
                "The machines have different weights: those on "
                f"{describe_machines(mismatched_reports)} are not those on "
                f"{describe_machines(reports[:1])}, and it is ambiguous which to use. Load the "
                "same weights on every machine, or only on rank 0 after register. To train from "
                "scratch, build the model from the same seed on every machine."
            )
        if transport.global_rank == 0:
            logger.warning("Only the first machine's weights were loaded, so they are broadcast.")
        replica = self._replica
        differing_tensors = find_differing_tensors(
            transport,
            {**replica.get_weights(), **replica.get_frozen_weights(), **replica.get_buffers()},
        )
        transport.broadcast_from_rank_zero([*differing_tensors.values()])
        replica.on_weights_changed(differing_tensors.keys() & replica.trained_parameters.keys())

    def _compute_checksum(self) -> int:
        """A packed model's matrices are not parameters, so its file's checksum is included."""
        replica = self._replica
        packed_checksums = [
            vars(module).get("packed_checksum") for module in replica.module.modules()
        ]
        sums = compute_checksums({**replica.get_weights(), **replica.get_frozen_weights()}.values())
        return compute_digest([sums, *filter(None, packed_checksums)])
