"""`GradientReducer`: a reducer that tracks training steps, and keeps residuals between them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from ...codec.encoder import RELATIVE
from ...compat.threads import register_exit_callback
from ...config import Config
from ...errors import ExchangeError
from ...exchange.codec_choice import CodecChoice
from ...exchange.operations import Operation
from ...exchange.plan import Ownership, Round, Tensors, TensorSpec, select_compressed_specs
from ...exchange.reducer import Reducer, Submission
from ...exchange.rounds.scheduler import RoundTask
from ...exchange.step_status import StepStatus
from ...network.transport import Transport
from ...network.validation import validate_on_all_ranks
from .mask_tracker import MaskTracker
from .residual_storage import get_compute_dtype
from .residual_store import ResidualStore
from .step import StepTracker

# Text generation gathers weights but never ends a step, so a status check is forced after this many
# gathers. The step record would otherwise grow without limit.
_MAX_UNCHECKED_GATHERS = 1000


class GradientReducer(Reducer):
    """Between `steps.begin` and `steps.end`, all ranks call `submit` and `flush` in the same order.

    If a framework needs each result immediately, they call `exchange` instead, and
    `check_step_status` once per step.
    """

    residuals: ResidualStore | None

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        config: Config,
        transport: Transport,
        ownership: Ownership | None = None,
        frozen_specs: Sequence[TensorSpec] = (),
        dtypes: Iterable[torch.dtype] = (),
        codec_choice: CodecChoice | None = None,
    ) -> None:
        """`frozen` lists the frozen parameters, which use no memory until unfrozen."""
        self._residual_dtype = (
            get_compute_dtype(config.state_dtype) if config.error_feedback else None
        )
        dtypes = [*dtypes, *(spec.dtype for spec in frozen_specs)]
        super().__init__(specs, config, transport, RELATIVE, ownership, dtypes, codec_choice)
        self.frozen_specs = tuple(frozen_specs)
        self.full_shapes: dict[str, tuple[int, ...]] = {}
        """The parameters' full shapes, for when the specs describe shards, as under HSDP."""
        self.depends_on_world_size = False
        """Whether some tensor's values are ordered by owner, as FSDP2's `Shard(1)` orders them."""
        if config.error_feedback:
            encoder = self._create_encoders(self.codec_choice.codec)[0]
            compressed_specs = select_compressed_specs(specs, config.exclude)
            self.residuals = ResidualStore(compressed_specs, config, encoder, self.ownership)
        self.mask_tracker = MaskTracker(
            select_compressed_specs(specs, config.exclude), transport.device
        )
        self.steps = StepTracker(config, transport, self.residuals, self.mask_tracker, self.record)
        self._unchecked_gather_count = 0
        self._is_unfinished = False
        register_exit_callback(self._abort_open_step)

    @property
    def is_compressing(self) -> bool:
        return self.steps.is_compressing

    @property
    def should_release_residuals(self) -> bool:
        return self.steps.is_compression_paused

    def close(self) -> None:
        self._abort_open_step()
        super().close()
        self.transport.close()

    def connect(self, transport: Transport, overlap: bool = False) -> None:
        super().connect(transport, overlap)
        self.steps.set_transport(self.transport)

    def reconnect(self, transport: Transport, overlap: bool) -> None:
        """Move to another group of ranks, keeping the residuals. Every rank must call this."""
        with validate_on_all_ranks(transport) as shared_settings:
            shared_settings.update(self.get_shared_settings())
        self.close()
        self.codec_choice = CodecChoice(self.config, transport.device)
        self.connect(transport, overlap)

    def unfreeze_parameters(self, names: Collection[str]) -> None:
        """Start reducing the parameters in `names` that were frozen until now."""
        if unfrozen_specs := tuple(spec for spec in self.frozen_specs if spec.name in names):
            self.specs += unfrozen_specs
            self.frozen_specs = tuple(spec for spec in self.frozen_specs if spec.name not in names)
            compressed_specs = select_compressed_specs(self.specs, self.config.exclude)
            with self._scheduler.use_codec_stream():
                self.mask_tracker.add_specs(compressed_specs)
            if self.residuals:
                self.residuals.add_specs(compressed_specs)

    def set_bits(self, bits: float) -> None:
        """Encode later steps at `bits` per value. Call it on every rank, between steps."""
        self.config = replace(self.config, bits=bits)
        self._compile_kernels()
        self._create_codec_contexts()
        if self.residuals:
            self.residuals.shaping = self._create_encoders(self.codec_choice.codec)[0].shaping

    def exchange(
        self, operation: Operation, tensors: Tensors, uncompressed: Tensors | None = None
    ) -> None:
        """Run a whole operation in place, ordered on the caller's stream.

        The `uncompressed` tensors are averaged without compression. No optimizer may use the
        results until `check_step_status` has returned.
        """
        transport = self.transport
        uncompressed = uncompressed or {}
        contents = [
            repr(operation.specs),
            [*uncompressed],
            self.is_compressing,
            self.codec_choice.codec.name,
        ]
        with self._run_in_order(), transport.timer.time_stage("exchange"):
            self.status_exchange.start_contents_check(
                transport, contents, [*tensors], not transport.counters["steps"]
            )
            self.submit(operation, tensors)
            for tensor in uncompressed.values():
                self.submit_uncompressed(tensor)
            self._close_submission()
            self._scheduler.finish(transport.channel.point_to_point.run_pre_wait_check).result()

    def check_step_status(self) -> StepStatus:
        """Return the status of all exchanges and gathers so far, or raise on every rank."""
        self._unchecked_gather_count = 0
        with self._run_in_order():
            return self._scheduler.finish(self._gather_status).result()

    def exchange_and_check(self, operation: Operation, tensors: Tensors) -> StepStatus:
        self.exchange(operation, tensors)
        return self.check_step_status()

    def count_gather(self) -> None:
        self._unchecked_gather_count += 1
        if self._unchecked_gather_count > _MAX_UNCHECKED_GATHERS and not self.steps.is_open:
            self.check_step_status()

    def require_finished(self) -> None:
        """Raise if an earlier exchange failed, since that left its tensors half written."""
        if self._is_unfinished:
            raise ExchangeError(
                "An earlier reduction failed, so the ranks may no longer hold the same gradients "
                "or weights. Restart from a checkpoint; you may still save one now."
            )

    def _create_task(self, submission: Submission, round_: Round) -> RoundTask[None]:
        """Scan each gradient before its first round modifies it."""
        new_tensors = {
            n: submission.tensors[n] for n in round_.names if n not in submission.started_names
        }
        submission.started_names.update(new_tensors)
        needs_scan = self.is_compressing or self.mask_tracker.can_accumulate
        task = super()._create_task(submission, round_)

        def scan_and_run() -> RoundTask[None]:
            self.record.run_guarded(lambda: self.mask_tracker.scan_gradients(new_tensors))
            yield from task

        return (
            scan_and_run()
            if new_tensors and needs_scan and submission.operation.uses_error_feedback
            else task
        )

    def _gather_status(self) -> StepStatus:
        try:
            status = self.status_exchange.gather_status(
                self.transport, [*filter(None, [self.residuals]), self.mask_tracker]
            )
        except ExchangeError:
            self.mask_tracker.discard_step()
            raise
        try:
            self.mask_tracker.correct_means(status.flags, self.transport, status.overflowed)
        except Exception:
            self.transport.channel.abort_connections()
            raise
        return status

    def _abort_open_step(self) -> None:
        """Abort the connections if a step is open: a thread may be waiting for a hung rank."""
        if self.steps.is_open:
            self.transport.channel.abort_connections()

    @contextmanager
    def _run_in_order(self) -> Iterator[None]:
        self._is_unfinished = True
        with self._scheduler.use_codec_stream():
            yield
        self._is_unfinished = False
