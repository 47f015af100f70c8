"""Shows `Config`'s fields as the keywords of public functions, in editors and in `help`."""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, TypedDict

from .config import Config


class Settings(TypedDict, total=False):
    """`Config`'s fields, for editors and type checkers, which do not run `document_settings`."""

    bits: float
    codec: str
    backend: str
    error_feedback: bool
    start_step: int
    exclude: Sequence[str]
    weight_bits: float | None
    state_dtype: str
    adaptive: bool
    local_steps: int
    sync_delay: int
    outer_lr: float
    outer_momentum: float
    outer_boost: float | None
    offload: bool
    coordinator: str | None
    min_machines: int


def document_settings[Function: Callable[..., Any]](function: Function) -> Function:
    """Lists each setting in the signature and docstring of a function that takes `**options`.

    The docstring must end with its `Args:` section.
    """
    signature = inspect.signature(function)
    *leading, options = signature.parameters.values()
    keyword = inspect.Parameter.KEYWORD_ONLY
    settings = [
        inspect.Parameter(setting.name, keyword, default=setting.default, annotation=setting.type)
        for setting in fields(Config)
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*leading, *settings, options])
    function.__doc__ = _append_descriptions(function.__doc__)
    return function


def _append_descriptions(docstring: str | None) -> str:
    descriptions = "\n".join(
        f"{setting.name}: {setting.metadata['description']}" for setting in fields(Config)
    )
    return f"{inspect.cleandoc(docstring or '')}\n{textwrap.indent(descriptions, '    ')}\n"


Config.__doc__ = _append_descriptions(f"{Config.__doc__}\n\nArgs:")
