"""Importing this loads the compiled CPU kernels, so that forked ranks inherit them."""

import gc
import importlib
from contextlib import suppress

import torch

import vcllm_comm
from vcllm_comm.codec.engines.probe import compile_passes
from vcllm_comm.codec.engines.select import close_codecs
from vcllm_comm.codec.tensor import open_encoder

# A thread pool would not survive the fork.
torch.set_num_threads(1)
compile_passes(
    open_encoder(vcllm_comm.Config(codec="quant"), torch.device("cpu")),
    torch.float32,
    torch.bfloat16,
)
with suppress(ImportError):
    importlib.import_module("av")
close_codecs()
# Each garbage collection in a rank would otherwise traverse, and so copy, every imported object.
gc.freeze()
