"""Logs one warning per compiler, to explain the delay while kernels compile."""

import functools
import logging


@functools.cache
def warn_once(compiler: str) -> None:
    # WARNING is printed by default, and a minute without output looks like a hang.
    logging.getLogger("vcllm_comm").warning(
        "vcllm-comm is compiling its kernels with %s, which takes about a minute. "
        "Later runs on this machine load them from disk.",
        compiler,
    )
