"""Brings one machine up to date from another, over a separate connection, while others train."""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....errors import ExchangeError
from ....exchange.plan import Tensors
from ....network import control
from ....network.transport import Transport
from ....network.validation import compute_checksums
from .sync_log import StateVersion, SyncLog, SyncRecord, copy_to_host_bytes

SOURCE_RANK, DESTINATION_RANK = range(2)
# The types of transfer, as they are sent: none, the missed syncs, or the whole outer state.
_NO_TRANSFER, _REPLAY, _FULL_COPY = "nothing", "syncs", "whole"
_MAX_JSON_BYTES = 1 << 26
# After a full copy, the log keeps all records this long, so the destination can request them.
_RETENTION_SECONDS = 60.0


def send_state(
    transport: Transport, sync_log: SyncLog, generation: int, get_unsynced: Callable[[], Tensors]
) -> None:
    """`get_unsynced` returns the frozen parameters and buffers, which no sync carries."""
    request = _exchange_json(transport, None)
    remote_version = StateVersion(*request["position"])
    with sync_log.lock:
        local_version = sync_log.version
        unsynced = get_unsynced()
        records = sync_log.get_records_since(remote_version)
        transfer_type = _REPLAY
        if (
            remote_version.run == local_version.run
            and remote_version.syncs > local_version.syncs
            and request["generation"] >= generation
        ):
            # The destination has completed a sync that this machine has not applied yet.
            transfer_type = _NO_TRANSFER
            records = []
        elif records is None:
            transfer_type = _FULL_COPY
            records = sync_log.export_state()
            sync_log.retain_all_until = float("inf")
        response = {
            "kind": transfer_type,
            "position": local_version,
            "step": sync_log.step,
            "count": len(records),
        }
    try:
        checksums = compute_checksums(unsynced.values()) if request["sums"] else []
        for (name, tensor), local_checksum, remote_checksum in zip(
            unsynced.items(), checksums, request["sums"], strict=False
        ):
            if local_checksum != remote_checksum:
                records.append(SyncRecord({"name": name}, [copy_to_host_bytes(tensor)]))
        headers = [[record.metadata, [*map(len, record.blobs)]] for record in records]
        _exchange_json(transport, response | {"parcels": headers})
        for record in records:
            data = torch.cat([*record.blobs])
            transport.start_all_to_all(data, {DESTINATION_RANK: len(data)}, {})()
        control.all_gather_int(transport, 0)
    finally:
        if transfer_type == _FULL_COPY:
            sync_log.retain_all_until = time.monotonic() + _RETENTION_SECONDS


def receive_state(
    transport: Transport,
    sync_log: SyncLog,
    generation: int,
    unsynced: Tensors,
    on_long_transfer: Callable[[], None],
    store_unsynced: Callable[[Tensors], None],
) -> None:
    """Update `sync_log`, and call `store_unsynced` with the source's differing `unsynced` tensors.

    Both happen under `sync_log.lock`, since this machine may be the next transfer's source.
    """
    request = {"position": sync_log.version, "generation": generation}
    _exchange_json(transport, request | {"sums": compute_checksums(unsynced.values())})
    response = _exchange_json(transport, None)
    transfer_type, record_count = response["kind"], response["count"]
    model_bytes = sum(tensor.nbytes for tensor in unsynced.values())
    for outer in sync_log.outer_optimizers:
        model_bytes += sum(tensor.nbytes for tensor in outer.global_weights.values())
    _validate_sizes([sizes for _, sizes in response["parcels"]], model_bytes)
    if transfer_type == _FULL_COPY or record_count > 2 * len(sync_log.outer_optimizers):
        on_long_transfer()
    records = []
    for metadata, sizes in response["parcels"]:
        empty = torch.empty(0, dtype=torch.uint8)
        data = transport.start_all_to_all(empty, {}, {SOURCE_RANK: sum(sizes)})()
        records.append(SyncRecord(metadata, data.split(sizes)))
    control.all_gather_int(transport, 0)

    version = StateVersion(*response["position"])
    with sync_log.lock:
        if transfer_type == _FULL_COPY:
            sync_log.import_state(
                records[:record_count], version.run, version.syncs, response["step"]
            )
        elif transfer_type == _REPLAY:
            for record in records[:record_count]:
                sync_log.replay_sync(record)
            sync_log.version = sync_log.version._replace(run=version.run)
            sync_log.step = max(sync_log.step, response["step"])
        if transfer_type != _NO_TRANSFER and sync_log.version != version:
            raise ExchangeError("the received state does not match the source's checksum")
        received = {}
        for record in records[record_count:]:
            name = record.metadata["name"]
            blob = record.blobs[0].clone()
            received[name] = blob.view(unsynced[name].dtype).view_as(unsynced[name])
        store_unsynced(received)


def _exchange_json(transport: Transport, value: object) -> Any:
    messages = control.all_gather_bytes(transport, json.dumps(value).encode(), _MAX_JSON_BYTES)
    return json.loads(messages[1 - transport.rank])


def _validate_sizes(blob_sizes_by_record: Sequence[Sequence[int]], model_bytes: int) -> None:
    """A record holds at most the global weights and momenta, plus 1 MiB of headers."""
    for sizes in blob_sizes_by_record:
        if min(sizes) < 0 or sum(sizes) > 2 * model_bytes + (1 << 20):
            raise ExchangeError(
                f"the source announced {sum(sizes):,} bytes, more than the model has"
            )
