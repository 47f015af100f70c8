"""`Reducer`: converts named tensors to packets, exchanges them between ranks, and decodes them."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch

from ..codec.encoder import RELATIVE, Encoder, Noise, use_codec_context
from ..codec.engines.base import LevelCodec, describe_codec
from ..codec.engines.probe import compile_passes
from ..codec.engines.select import select_codec
from ..codec.format import packet
from ..codec.tiling import DTYPES
from ..config import Config
from ..errors import ExchangeError
from ..network import connect, traffic
from ..network.machines import Machines
from ..network.transport import Transport
from ..network.validation import compute_digest, validate_on_all_ranks
from ..stats import LayerStats, Stats
from . import plan
from .codec_choice import CodecChoice
from .operations import AllReduce, Operation, ReduceScatter
from .plan import Ownership, Planner, Round, Tensors, TensorSpec
from .residuals import Residuals
from .rounds.collectives import Collectives
from .rounds.scheduler import Mode, RoundTask, Scheduler
from .rounds.shard_coder import ShardCoder
from .rounds.step_record import StepRecord
from .step_status import StepStatus, StepStatusExchange


@dataclass
class Submission:
    operation: Operation
    pending_rounds: list[Round]
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    started_names: set[str] = field(default_factory=set)
    """The names of the tensors for which at least one round has started."""
    start_time: float = field(default_factory=time.perf_counter)


class _CodecContext(NamedTuple):
    """The objects that depend on the codec, which loading a checkpoint may change."""

    planner: Planner
    collectives: Collectives


class Reducer:
    """Runs compressed collectives on a model's tensors.

    `create_reducer` returns one that is ready. All ranks then call `submit` and `flush` in the same
    order.
    """

    residuals: Residuals | None = None
    _residual_dtype: torch.dtype | None = None

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        config: Config,
        transport: Transport,
        noise: Noise = RELATIVE,
        ownership: Ownership | None = None,
        dtypes: Iterable[torch.dtype] = (),
        codec_choice: CodecChoice | None = None,
    ) -> None:
        """Compile kernels for the specs' dtypes, and for `dtypes`, to which a framework may cast.

        A model's reducers share one `codec_choice`.
        """
        self.specs, self.config, self.transport = tuple(specs), config, transport
        self.status_transport: Transport | None = None
        """The ranks that agree on each step's status, if they are a superset of `transport`'s."""
        self.ownership = ownership or {}
        self._noise = noise
        self.codec_choice = codec_choice or CodecChoice(config, transport.device)
        self._dtypes = {*dtypes, *(spec.dtype for spec in specs)}
        self._compile_kernels()
        self.record = StepRecord(transport.counters)
        self.status_exchange = StepStatusExchange(self.record)
        self._submission: Submission | None = None

    @property
    def engine_name(self) -> str:
        return describe_codec(self.codec_choice.codec)

    @property
    def is_compressing(self) -> bool:
        return True

    @property
    def should_release_residuals(self) -> bool:
        """Whether this step adds the residuals to the gradients, and sends them uncompressed."""
        return False

    def get_shared_settings(self) -> dict[str, Any]:
        """Return the settings that must be equal on all ranks.

        The backend may differ, since engines of one codec read each other's bitstreams.
        """
        settings = asdict(self.config)
        del settings["backend"]
        return settings | {
            "the packet format": packet.VERSION,
            "the value count": sum(spec.size for spec in self.specs),
            "the digest of names, shapes and dtypes": compute_digest(repr(self.specs)),
            "the digest of the owners": compute_digest(self.ownership),
        }

    def connect(self, transport: Transport, overlap: bool = False) -> None:
        """Use the ranks of `transport` from now on. Every rank must call this.

        With `overlap`, `submit` does not block, so that rounds overlap the caller's work.
        """
        # Discard any submission and records from an exchange that failed on earlier connections.
        self._submission = None
        self.record.read([])
        self.transport = transport = connect.create_exchange_transport(transport, overlap)
        mode = Mode.INLINE
        if overlap:
            mode = Mode.BACKGROUND if transport.channel.is_private else Mode.ENCODE_AHEAD
        self._scheduler = Scheduler(
            transport.device, mode, on_failure=transport.channel.abort_connections
        )
        self.codec_choice.select_codec(self.specs, self.status_transport or transport)
        self._create_codec_contexts()

    def compute_limits(self, codec: LevelCodec) -> plan.Limits:
        # A job with both CPU and GPU ranks must use the CPU's smaller batches on all ranks.
        device_type = "cpu" if self.transport.topology.has_cpu else "cuda"
        return plan.compute_limits(device_type, self.config, codec.waits_for_host)

    def close(self) -> None:
        self._scheduler.close()

    def plan_rounds(self, operation: Operation) -> list[Round]:
        exclude = tuple(self.config.exclude) if self.is_compressing else ("*",)
        return operation.plan_rounds(self._codec_context.planner, exclude)

    def submit(
        self, operation: Operation, tensors: Tensors, bucket: torch.Tensor | None = None
    ) -> None:
        """Submit some of an operation's contiguous tensors. They hold the results after `flush`.

        `bucket`, if given, is the buffer that `tensors` view, with the same layout on every rank.
        """
        if self._submission is None:
            self._submission = Submission(operation, self.plan_rounds(operation))
        submission = self._submission
        collectives = self._codec_context.collectives
        assert submission.operation is operation
        submission.tensors.update(tensors)
        ready_rounds = [
            round_
            for round_ in submission.pending_rounds
            if all(name in submission.tensors for name in round_.names)
        ]
        submission.pending_rounds = [
            round_ for round_ in submission.pending_rounds if round_ not in ready_rounds
        ]
        should_release = self.should_release_residuals and operation.uses_error_feedback
        tasks = [collectives.release_residuals(tensors)] if should_release else []
        if self.should_release_residuals and bucket is not None:
            # The whole bucket is reduced, as in plain DDP. Results then depend on the bucket
            # layout, but under `adaptive` they already depend on timing.
            tasks.append(collectives.all_reduce_uncompressed([bucket]))
        else:
            tasks += [self._create_task(submission, round_) for round_ in ready_rounds]
        self._scheduler.add_rounds(tasks)

    def submit_uncompressed(self, tensor: torch.Tensor) -> None:
        """Queue an uncompressed mean of a dense or sparse tensor outside the operation.

        Call it before `flush`.
        """
        self._scheduler.add_rounds([self._codec_context.collectives.all_reduce_unplanned(tensor)])

    def flush(self) -> Future[StepStatus]:
        """Finish the submitted rounds, and return a future for the step's status.

        The future succeeds on all ranks or raises ExchangeError on all. The device is read once.
        """
        start_time = self._close_submission()

        def gather_status() -> StepStatus:
            status = self._gather_status()
            self.transport.counters.add(exchange_seconds=time.perf_counter() - start_time)
            return status

        return self._scheduler.finish(gather_status)

    def replay_transcript(
        self,
        operation: AllReduce,
        rank_count: int,
        packets: Sequence[torch.Tensor],
        tensors: Tensors,
    ) -> None:
        """Decode a transcript's `packets` into `tensors`.

        The transcript is of `operation` on `rank_count` machines with one rank each.
        """
        planner = Planner(
            Machines(range(rank_count)), self.compute_limits(self.codec_choice.codec), {}
        )
        rounds = operation.plan_rounds(planner, tuple(self.config.exclude))
        device = self.transport.device
        with use_codec_context(device):
            for round_, data in zip(rounds, packets, strict=True):
                self._codec_context.collectives.replay_round(
                    round_, data.to(device, copy=True), tensors
                )
        if corruption := self.record.read([])[0].corruption:
            raise ExchangeError(corruption)

    def get_stats(self, *other_reducers: "Reducer") -> Stats:
        """Return this reducer's statistics, combined with those of the same model's `others`."""
        layers = {
            name: layer
            for reducer in (self, *other_reducers)
            for name, layer in reducer._compute_layer_stats().items()
        }
        return self.transport.counters.merge_with(
            [reducer.transport.counters for reducer in other_reducers]
        ).to_stats(
            engine=self.engine_name,
            relative_error=max(
                reducer.record.error_tracker.relative_error for reducer in (self, *other_reducers)
            ),
            carried_error=math.hypot(*(layer.carried_error for layer in layers.values())),
            layers=layers,
        )

    @property
    def _codec_context(self) -> _CodecContext:
        return self._codec_contexts[self.codec_choice.codec.name]

    def _gather_status(self) -> StepStatus:
        return self.status_exchange.gather_status(self.status_transport or self.transport, ())

    def _create_task(self, submission: Submission, round_: Round) -> RoundTask[None]:
        return submission.operation.create_task(
            self._codec_context.collectives, round_, submission.tensors
        )

    def _create_codec_contexts(self) -> None:
        self._codec_contexts = {
            name: self._create_codec_context(codec)
            for name, codec in self.codec_choice.available_codecs.items()
        }

    def _create_codec_context(self, codec: LevelCodec) -> _CodecContext:
        transport = self.transport
        limits = self.compute_limits(codec)
        gradient_encoder, weight_encoder = self._create_encoders(codec)
        common_arguments = self.record, transport.timer, limits.max_batch_values
        # Weights need no residual, because one delta's compression error is part of the next.
        coders = (
            ShardCoder(gradient_encoder, self.residuals, *common_arguments),
            ShardCoder(weight_encoder, None, *common_arguments, is_gradients=False),
        )
        collectives = Collectives(transport, self._scheduler, self.record, *coders)
        return _CodecContext(Planner(transport.machines, limits, self.ownership), collectives)

    def _create_encoders(self, codec: LevelCodec) -> list[Encoder]:
        """Return the encoders of gradients and of weights."""
        rates = self.config.bits, self.config.weight_bits or self.config.bits
        return [Encoder(codec, bits, self._noise) for bits in rates]

    def _compile_kernels(self) -> None:
        """Validate each codec at the configured bit rates, and compile every kernel of a step."""
        for codec in self.codec_choice.available_codecs.values():
            gradient_encoder, weight_encoder = self._create_encoders(codec)
            for encoder in (gradient_encoder, weight_encoder):
                select_codec(codec.backend, codec.name, codec.device, encoder.bits)
            for dtype in self._dtypes.intersection(DTYPES):
                compile_passes(gradient_encoder, dtype, self._residual_dtype)
                if self.config.weight_bits is not None:
                    compile_passes(weight_encoder, dtype, None)

    def _compute_layer_stats(self) -> dict[str, LayerStats]:
        residual_norms = self.residuals.compute_norms() if self.residuals else {}
        return {
            spec.name: LayerStats(
                values=spec.size,
                relative_error=self.record.error_tracker.relative_errors.get(spec.name, 0.0),
                carried_error=residual_norms.get(spec.name, 0.0),
            )
            for spec in plan.select_compressed_specs(self.specs, self.config.exclude)
        }

    def _close_submission(self) -> float:
        """Check that every tensor was submitted, count the bytes, and return the start time."""
        submission, self._submission = self._submission, None
        transport = self.transport
        assert submission is not None
        operation, tensors = submission.operation, submission.tensors
        if missing_names := [spec.name for spec in operation.specs if spec.name not in tensors]:
            raise ExchangeError(
                f"The step ended without {missing_names}. Every step needs every tensor."
            )
        phase_bytes = (
            traffic.compute_ring_bytes(transport, sum(tensor.nbytes for tensor in tensors.values()))
            / 2
        )
        transport.counters.add(uncompressed_bytes=phase_bytes * operation.phase_count)
        if isinstance(operation, ReduceScatter):
            transport.counters.add(
                second_leg_bytes=phase_bytes * (transport.reduce_scatter_legs - 1)
            )
        return submission.start_time


def create_reducer[R: Reducer](
    transport: Transport, build: Callable[[dict[str, Any]], R], overlap: bool = False
) -> R:
    """Return the reducer that `build` constructs, validated on all ranks and connected.

    Every rank must call this. If `build` fails on any, all raise. It may add further settings that
    must be equal on all ranks to the dict that it gets.
    """
    with validate_on_all_ranks(transport) as shared_settings:
        reducer = build(shared_settings)
        shared_settings.update(reducer.get_shared_settings())
    reducer.connect(transport, overlap)
    return reducer
