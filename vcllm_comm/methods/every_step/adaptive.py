"""`adaptive`: chooses between compressed and uncompressed exchange, by their measured times."""

from collections import deque
from statistics import median

_TRIAL_TIME_FRACTION = 0.01
_MIN_STEPS_BETWEEN_TRIALS = 20
_TRIAL_STEPS = 2
_RECENT_STEPS = 5
# Switch only if the other mode takes less than this fraction of the current mode's time.
_SWITCH_TIME_RATIO = 0.95
# A trial ends after one step if it is this many times slower, which warm-up cannot explain.
_EARLY_STOP_TIME_RATIO = 2.0


class AdaptivePolicy:
    """Uses the faster of compressed and uncompressed exchange, and periodically times the other.

    It reads no clock, so ranks that record the same times make the same choices.
    """

    def __init__(self) -> None:
        self.prefers_compression = True
        self._is_warmed_up = False
        self._recent_times: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._trial_times: list[float] | None = None
        self._alternative_seconds: float | None = None
        self._trial_cost = 0.0
        self._steps_since_trial = 0
        self._seconds_since_trial = 0.0

    @property
    def should_compress(self) -> bool:
        return self.prefers_compression == (self._trial_times is None)

    def record_time(self, seconds: float) -> None:
        """Record the exchange time of a step that followed `should_compress`."""
        if not self._is_warmed_up:
            self._is_warmed_up = True
        elif self._trial_times is not None:
            self._trial_times.append(seconds)
            self._evaluate_trial(self._trial_times)
        else:
            self._recent_times.append(seconds)
            self._steps_since_trial += 1
            self._seconds_since_trial += seconds
            if self._is_trial_due():
                self._trial_times = []

    def _is_trial_due(self) -> bool:
        if self._alternative_seconds is None:
            return True
        has_slowed = self._alternative_seconds < _SWITCH_TIME_RATIO**2 * median(self._recent_times)
        if has_slowed and self._steps_since_trial >= _RECENT_STEPS // 2 + 1:
            return True
        is_cost_amortized = _TRIAL_TIME_FRACTION * self._seconds_since_trial >= self._trial_cost
        return is_cost_amortized and self._steps_since_trial >= _MIN_STEPS_BETWEEN_TRIALS

    def _evaluate_trial(self, trial_times: list[float]) -> None:
        current_seconds, trial_seconds = median(self._recent_times), trial_times[-1]
        if (
            len(trial_times) < _TRIAL_STEPS
            and trial_seconds < _EARLY_STOP_TIME_RATIO * current_seconds
        ):
            return
        self._alternative_seconds = trial_seconds
        if trial_seconds < _SWITCH_TIME_RATIO * current_seconds:
            self.prefers_compression = not self.prefers_compression
            self._alternative_seconds = current_seconds
            self._recent_times = deque([trial_seconds], maxlen=_RECENT_STEPS)
        self._trial_cost = len(trial_times) * abs(trial_seconds - current_seconds)
        if max(trial_seconds, current_seconds) >= _EARLY_STOP_TIME_RATIO * min(
            trial_seconds, current_seconds
        ):
            self._trial_cost = abs(trial_seconds - current_seconds)
        self._trial_times = None
        self._steps_since_trial = 0
        self._seconds_since_trial = 0.0
