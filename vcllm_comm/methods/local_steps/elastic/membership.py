"""Finds the run's other machines, and forms a group with them again after each change."""

import logging
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import Any

import torch

from ....config import Config
from ....errors import ConfigError, ExchangeError, StateError
from ....exchange.plan import Tensors
from ....network import connect, control
from ....network.heartbeat import NOTE_LIFETIME_SECONDS, HeartbeatClient, StatusMessages, Token
from ....network.rendezvous_store import RendezvousStore
from ....network.transport import Transport
from ....network.validation import compute_digest
from . import state_transfer
from .member_status import MemberStatus, best_of, names_of
from .sync_log import SyncLog

logger = logging.getLogger("vcllm_comm")

# A machine is lost after ten silent seconds, during the first of which its note is still listed.
_LOST_SECONDS, _MAX_POLL_SECONDS = 10.0 - NOTE_LIFETIME_SECONDS, 3.0
_FIRST_ANSWER_SECONDS = 60.0
# A new run waits this long for machines that have registered, since they may be loading it.
_LOADING_SECONDS = 30.0
_FAILURES_TO_GIVE_UP, _SITTING_OUT_SECONDS = 3, 30.0
_LEAST_TIMEOUT_SECONDS, _SLOWEST_BITS_A_SECOND = 40.0, 4e6


@dataclass(eq=False)
class PeerGroup:
    """Connections to some machines, which are closed if one of them stops sending heartbeats."""

    peers: Sequence[MemberStatus]
    transport: Transport | None = None
    is_closed: bool = False

    def end(self) -> None:
        self.is_closed = True
        if self.transport:
            self.transport.channel.abort_connections()


class ElasticMembership:
    def __init__(
        self,
        config: Config,
        settings: dict[str, Any],
        sync_log: SyncLog,
        transport: Transport,
        untrained: Callable[[], Tensors],
    ) -> None:
        assert config.coordinator is not None
        self._config, self._settings, self._sync_log = config, settings, sync_log
        self._transport, self._untrained = transport, untrained
        token, own_id = Token(), uuid.uuid4().hex[:12]
        # A transfer holds a slice's global weights and momentum, or a fragment at up to 8 bits.
        sizes = [[spec.size for spec in outer.specs] for outer in sync_log.outer_optimizers]
        bits = max(max(64 * max(each, default=0), 8 * sum(each)) for each in sizes)
        timeout = timedelta(seconds=_LEAST_TIMEOUT_SECONDS + bits / _SLOWEST_BITS_A_SECOND)
        self._board = board = RendezvousStore(config.coordinator, token, timeout)
        name = f"{socket.gethostname()} ({board.host}:{board.port})"
        self._card = MemberStatus(own_id, name, [board.host, board.port], compute_digest(settings))
        self._lobby = HeartbeatClient(
            config.coordinator, own_id, token, lambda: asdict(self.local_status), self._read
        )
        self._seen = threading.Condition()
        self._has_answer = threading.Event()
        self._others: list[MemberStatus] = []
        self._absences: dict[str, float] = {}
        self._read_at, self._sits_out_until = time.monotonic(), 0.0
        self._calls: set[PeerGroup] = set()
        self._answered: set[str] = set()
        self._members: Sequence[MemberStatus] = ()
        self._has_checkpoint = False
        self.group: PeerGroup | None = None
        self.failure_count = 0
        """The number of failed groups and state transfers since this machine's last sync."""
        self.has_joining_member = self.is_leaving = False
        self.pending_unsynced: dict[str, torch.Tensor] = {}
        """Frozen parameters and buffers that the training thread has not applied yet."""
        self._waiting_for = "Waiting for the other machines."

    @property
    def local_status(self) -> MemberStatus:
        differs = any(c.settings_digest != self._card.settings_digest for c in self._others)
        position = self._sync_log.version._asdict()
        return replace(self._card, **position, settings=self._settings if differs else None)

    @property
    def wait_reason(self) -> str:
        return self._lobby.error_message or self._waiting_for

    def wait_for_coordinator(self) -> None:
        """Wait for the coordinator's first response. Raise on a wrong token or a timeout."""
        self._lobby.start()
        deadline = time.monotonic() + _FIRST_ANSWER_SECONDS
        while not self._has_answer.wait(0.1):
            if self._lobby.is_token_rejected:
                raise ConfigError(
                    f"VCLLM_TOKEN is not that of the coordinator at {self._config.coordinator}. "
                    "Set the run's token on this machine."
                )
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"{self._lobby.error_message} Start this release's `python -m vcllm_comm "
                    "coordinator` there, and open its port."
                )

    def start(self, was_loaded: bool) -> None:
        self._has_checkpoint, self.is_leaving = self._sync_log.version.syncs > 0, False
        self._post(was_loaded=was_loaded, has_been_in_group=False, generation=0)

    def form_group(self) -> PeerGroup | None:
        """Return the next group once it is connected, or None if this machine is leaving."""
        began = time.monotonic()
        while not self.is_leaving:
            with self._seen:
                if not self._seen.wait(0.5):
                    continue
            try:
                if group := self._try_to_gather(time.monotonic() - began):
                    return group
            except ExchangeError as error:
                self.handle_failure(error)
        return None

    def leave_group(self) -> None:
        group, self.group = self.group, None
        if group:
            self._close(group)
        is_ready = self._card.is_ready and not self.is_leaving
        self._post(is_in_group=False, invites=[], is_ready=is_ready)

    def handle_failure(self, error: Exception) -> None:
        """Leave the group. If groups go on failing, members take turns to stay out of the next."""
        members = self.group.peers if self.group else ()
        self.leave_group()
        self.failure_count += 1
        self._waiting_for = f"{names_of(members) or 'A call'}: {error}"
        logger.log(
            logging.WARNING if self.failure_count > 1 else logging.INFO, "%s", self._waiting_for
        )
        if self.failure_count >= _FAILURES_TO_GIVE_UP:
            if not self._card.has_been_in_group:
                raise ConfigError(
                    f"This machine cannot join the run. {self._waiting_for}. Every machine must "
                    "reach every other's TCP ports. Set VCLLM_ADDRESS if an address is wrong."
                ) from error
            turn = members[self._card.generation % len(members)].id if members else None
            if len(members) > self._config.min_machines and turn == self._card.id:
                self._sits_out_until = time.monotonic() + _SITTING_OUT_SECONDS

    def abort_connections(self) -> None:
        for call in [*self._calls]:
            call.end()

    def close(self) -> None:
        self.abort_connections()
        self._lobby.close()

    def _try_to_gather(self, waited: float) -> PeerGroup | None:
        own, seen = self.local_status, self._others
        self._require_same_settings(own, [card for card in seen if card.run])
        alike = [card for card in seen if card.settings_digest == own.settings_digest]
        others = [card for card in alike if card.run]
        for host in others:
            if (
                own.id in host.invites
                and host.generation > own.generation
                and host.version == own.version
            ):
                by_id = {card.id: card for card in (own, *others)}
                if by_id.keys() >= {*host.invites}:
                    return self._enter([by_id[key] for key in host.invites], host.generation)
        if (best := best_of([own, *others])).version != own.version or (
            not own.has_been_in_group and best is not own and self._untrained() and not own.is_ready
        ):
            self._catch_up_from(best)
        self._post(is_ready=time.monotonic() > self._sits_out_until)

        others = [card for card in others if card.is_ready and card.run == own.run]
        members, least = sorted([own, *others], key=lambda card: card.id), self._config.min_machines
        if len(members) < least:
            self._waiting_for = (
                f"Waiting for min_machines={least}, with {names_of(members)} so far."
            )
        is_loading = (
            not own.syncs and waited < _LOADING_SECONDS and any(not c.is_ready for c in alike)
        )
        is_agreed = all(
            card.version == best.version and not card.is_in_group for card in (*members, best)
        )
        if (
            own.is_ready
            and members[0] is own
            and len(members) >= least
            and is_agreed
            and not is_loading
        ):
            generation = 1 + max(card.generation for card in members)
            self._post(invites=[card.id for card in members], generation=generation)
            return self._enter(members, generation)
        return None

    def _enter(self, members: Sequence[MemberStatus], generation: int) -> PeerGroup:
        ids = [card.id for card in members]
        self.group = group = PeerGroup(members)
        self._post(generation=generation, is_in_group=True)
        self._connect(group, members[0], [ids, generation], ids.index(self._card.id))
        self._post(invites=[], has_been_in_group=True)
        self.has_joining_member = self._has_checkpoint = False
        before = {card.id for card in self._members}
        came = [card for card in members if card.id not in before and card.id != self._card.id]
        left = [card for card in self._members if card.id not in ids]
        for cards, verb in ((came, "joined" if before else "found"), (left, "lost")):
            for card in cards:
                text = f"{card.name} joined" if verb == "joined" else f"{verb} {card.name}"
                logger.warning("vcllm-comm: %s. The run has %d machines.", text, len(members))
        self._members = members
        return group

    def _catch_up_from(self, giver: MemberStatus) -> None:
        own = self.local_status
        if self._has_checkpoint and giver.run != own.run:
            raise StateError(
                f"This machine loaded a checkpoint of run {own.run}, and {giver.name} has run "
                f"{giver.run}. To join that run, start without a checkpoint. To resume this one, "
                "stop the others, and start them after this machine."
            )
        self._waiting_for = f"Catching up from {giver.name}."
        ticket = uuid.uuid4().hex
        is_new = giver.run != own.run or not (own.has_been_in_group or own.is_ready)
        untrained = self._get_latest_untrained() if is_new else {}
        self._post(asks=[giver.id, ticket])
        try:
            with self._pair([giver, own], ticket, state_transfer.DESTINATION_RANK) as pair:
                state_transfer.receive_state(
                    pair,
                    self._sync_log,
                    own.generation,
                    untrained,
                    lambda: self._post(is_ready=False),
                    self._keep_untrained,
                )
        except ExchangeError as error:
            self._post(is_ready=False)
            raise ExchangeError(f"catching up from {giver.name} failed: {error}") from error
        finally:
            self._post(asks=[])
        self._has_checkpoint, self.failure_count = False, self.failure_count * own.is_ready

    def _keep_untrained(self, values: Tensors) -> None:
        self.pending_unsynced |= values

    def _get_latest_untrained(self) -> Tensors:
        """Return the frozen parameters and buffers, with those that training has yet to take."""
        with self._sync_log.lock:
            return {**self._untrained(), **self.pending_unsynced}

    def _serve(self, taker: MemberStatus) -> None:
        # The taker reports any failure, and asks again.
        with (
            suppress(ExchangeError),
            self._pair(
                [self.local_status, taker], taker.asks[1], state_transfer.SOURCE_RANK
            ) as pair,
        ):
            state_transfer.send_state(
                pair, self._sync_log, self._card.generation, self._get_latest_untrained
            )

    @contextmanager
    def _pair(self, cards: Sequence[MemberStatus], ticket: str, rank: int) -> Iterator[Transport]:
        call = PeerGroup(cards)
        try:
            yield self._connect(
                call, cards[state_transfer.SOURCE_RANK], ticket, rank, torch.device("cpu")
            )
        finally:
            self._close(call)

    def _connect(
        self,
        call: PeerGroup,
        host: MemberStatus,
        topic: Any,
        rank: int,
        device: torch.device | None = None,
    ) -> Transport:
        self._calls.add(call)
        size = len(call.peers)
        group = self._board.connect(
            host.store, topic, rank, size, lambda: call.is_closed or self.is_leaving
        )
        call.transport = connect.create_peer_transport(self._transport, group, device)
        if call.is_closed:
            call.end()
        # No machine may fail, and drop its connections, while another is still making them.
        control.all_gather_int(call.transport, 0)
        return call.transport

    def _close(self, call: PeerGroup) -> None:
        self._calls.discard(call)
        call.end()
        if call.transport:
            call.transport.close()

    def _post(self, **changes: Any) -> None:
        if (card := replace(self._card, **changes)) != self._card:
            self._card = card
            self._lobby.request_heartbeat()

    def _read(self, notes: StatusMessages) -> bool:
        """Act on the coordinator's reply, on the lobby's thread."""
        own, now = self.local_status, time.monotonic()
        others = [MemberStatus.from_message(note) for key, note in notes.items() if key != own.id]
        # The cap keeps a coordinator outage from counting towards `_LOST_SECONDS`.
        elapsed, self._read_at = min(now - self._read_at, _MAX_POLL_SECONDS), now
        present = {card.id for card in (own, *others)}
        absent = {peer.id for call in [*self._calls] for peer in call.peers} - present
        self._absences = {key: self._absences.get(key, 0) + elapsed for key in absent}
        for call in [*self._calls]:
            patience = _LOST_SECONDS if call.transport else _MAX_POLL_SECONDS
            if any(self._absences.get(peer.id, 0) > patience for peer in call.peers):
                call.end()
        alike = [card for card in others if card.settings_digest == own.settings_digest]
        if group := self.group:
            self._watch(group, own, alike)
        for taker in (card for card in alike if card.asks[:1] == [own.id]):
            if taker.asks[1] not in self._answered:
                self._answered.add(taker.asks[1])
                threading.Thread(
                    target=self._serve, args=(taker,), name="vcllm-give", daemon=True
                ).start()
        with self._seen:
            self._others = others
            self._seen.notify_all()
        self._has_answer.set()
        return any((card.run and not card.is_in_group) or card.invites for card in (own, *alike))

    def _watch(self, group: PeerGroup, own: MemberStatus, others: Sequence[MemberStatus]) -> None:
        ids = {card.id for card in group.peers}
        inside, outside = ([c for c in others if (c.id in ids) == side] for side in (True, False))
        has_left = any((c.generation, not c.is_in_group) > (own.generation, False) for c in inside)
        best = best_of([own, *inside, *(card for card in outside if card.is_in_group)])
        if is_outranked := best.id not in ids:
            logger.warning(
                "vcllm-comm: %s is in a separate run, and this machine joins that.", best.name
            )
        if own.is_in_group and (has_left or is_outranked):
            group.end()
        self.has_joining_member = any(
            c.is_ready and c.run == own.run and not c.is_in_group for c in outside
        )

    def _require_same_settings(self, own: MemberStatus, others: Sequence[MemberStatus]) -> None:
        best = best_of([own, *others])
        if (
            best.settings
            and best.settings_digest != own.settings_digest
            and not own.has_been_in_group
        ):
            differences = [
                f"{name} is {self._settings.get(name)!r} here and {theirs!r} there"
                for name, theirs in best.settings.items()
                if compute_digest(theirs) != compute_digest(self._settings.get(name))
            ]
            raise ConfigError(
                f"This machine does not fit the run on {best.name}: {', and '.join(differences)}. "
                "Give every machine the same model, settings and version."
            )
