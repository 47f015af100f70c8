"""Named ranges in `torch.profiler`'s traces."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.autograd import profiler


def record_range(name: str) -> AbstractContextManager[Any]:
    """Mark a block as `vcllm::<name>`. With no profiler on, a range would only cost host time."""
    is_enabled = profiler._is_profiler_enabled
    return profiler.record_function(f"vcllm::{name}") if is_enabled else nullcontext()
