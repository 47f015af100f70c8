"""Real launchers, and a Hugging Face model that needs no download."""

import importlib
import io
import os
import runpy
import socket
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from helpers import TEXT, run_command
from support.ranks import RankError, run_ranks

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


def launch_command(*command, **options):
    """Run `command`, assert that it succeeds, and return its output."""
    result = run_command(*command, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


def run_on_two_ranks(script, *arguments, cwd=None):
    """Run `script` as torchrun would, but on two forked ranks, which avoids importing PyTorch."""
    with tempfile.NamedTemporaryFile("r") as output:
        argv = [str(argument) for argument in (script, *arguments)]
        try:
            run_ranks(_run_script, 2, argv, cwd or Path.cwd(), find_free_port(), output.name)
        except RankError as error:
            error.add_note(output.read())
            raise
        return output.read()


def _run_script(argv, cwd, port, output):
    rank = str(dist.get_rank())
    dist.barrier()
    dist.destroy_process_group()
    os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="test")
    os.environ["OMP_NUM_THREADS"] = "1"
    os.chdir(cwd)
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    sys.argv = argv
    sys.path.insert(0, str(Path(argv[0]).parent))
    runpy.run_path(argv[0], run_name="__main__")
    sys.stdout.flush()


def run_benchmark(script, *arguments):
    """Run a benchmark in this process, whose fork server has PyTorch. Return its output."""
    with (
        mock.patch.object(sys, "argv", [script, *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as output,
    ):
        importlib.import_module(f"benchmarks.{script}").main()
    return output.getvalue()


def find_free_port():
    with socket.socket() as handle:
        handle.bind(("127.0.0.1", 0))
        return handle.getsockname()[1]


def save_tiny_model(directory, width=64, context=64):
    import tokenizers
    import torch
    import transformers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(TEXT)], vocab_size=300, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    config = transformers.GPT2Config(
        vocab_size=300, n_positions=context, n_embd=width, n_layer=1, n_head=2
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(directory)
    return directory
