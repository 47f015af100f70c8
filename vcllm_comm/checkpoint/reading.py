"""Turns what `state_dict()` returned, in this release or an earlier one, into rank states."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..errors import StateError
from . import legacy, legacy_pickles
from .state import VERSION, RankState

legacy_pickles.register_module_paths()


def parse_states(saved: Any) -> list[RankState]:
    if isinstance(saved, list | tuple):
        return [state for item in saved for state in parse_states(item)]
    if not isinstance(saved, Mapping) or not {"format", "local_format"} & saved.keys():
        raise StateError("This is not vcllm-comm's state. Pass what state_dict() returned.")
    is_local = "local_format" in saved
    version = saved["local_format" if is_local else "format"]
    if version not in range(1, VERSION + 1):
        raise StateError(
            f"The state has format {version}, and this vcllm-comm reads 1 to {VERSION}. Upgrade it."
        )
    with report_corruption():
        parts = {int(key[4:]): part for key, part in saved.items() if key.startswith("rank")}
        if version == VERSION:
            return [*map(RankState.from_part, parts.values())]
        read = legacy.read_local_steps if is_local else legacy.read_every_step
        return [read(saved, rank, part) for rank, part in parts.items()]


@contextmanager
def report_corruption() -> Iterator[None]:
    """Turn the errors of a state that lacks its format's structure into StateError."""
    try:
        yield
    except StateError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StateError(
            f"The saved state is damaged ({type(error).__name__}: {error}). Use another checkpoint."
        ) from error
