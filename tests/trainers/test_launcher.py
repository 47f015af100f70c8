"""`python -m vcllm_comm.run` over unedited DDP and FSDP2 scripts."""

import logging
import pickle
import re
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import trainer_helpers
from helpers import ROOT, all_equal, all_gather_objects, create_mlp, flatten_tensors, run_command
from launching import TORCHRUN, find_free_port, launch_command
from support import releases
from support.ranks import read_bytes_at_barrier, run_ranks
from vcllm_comm import LocalState, StateError
from vcllm_comm import run as launcher
from vcllm_comm.compat.patching import list_patches
from vcllm_comm.launcher.auto_register import AutoRegistrar

SCRIPT = """
import sys, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

def main():
    should_create_group = not dist.is_initialized()
    if should_create_group:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(96, 96) for _ in range(2)))
    scaler = torch.amp.GradScaler("cpu", enabled=False)
{wrap}
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    torch.manual_seed(dist.get_rank())
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(8, 96)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        print("stepped")
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    torch.save(torch.cat([p.flatten() for p in weights]), f"{{sys.argv[1]}}/{{dist.get_rank()}}.pt")
    if should_create_group:
        dist.destroy_process_group()

if __name__ == "__main__":
    main()
"""
DDP = "model = DDP(model)"
BLOCKS = "from torch.distributed.fsdp import fully_shard\n[fully_shard(block) for block in model]"
FSDP = f"{BLOCKS}\nfully_shard(model)"
SCALER = 'scaler = torch.amp.GradScaler("cpu", growth_interval=1)\n'
QUANT = ["--codec", "quant"]


def write_script(directory, wrap):
    path = Path(directory, "train.py")
    path.write_text(SCRIPT.format(wrap=textwrap.indent(wrap, "    ")))
    return path


def run_on_this_rank(arguments):
    """Return the launcher's log messages and the script's printed lines, in order."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vcllm_comm").addHandler(handler)
    sys.argv = ["run", *map(str, arguments)]
    with mock.patch("builtins.print", lines.append), mock.patch.dict("os.environ") as environment:
        environment["RANK"] = str(dist.get_rank())
        try:
            launcher.main()
        except ValueError as error:
            lines.append(str(error))
    return lines


def launch_script(directory, wrap, *flags):
    rank_0_lines, rank_1_lines = run_ranks(
        run_on_this_rank, 2, [*flags, write_script(directory, wrap), directory]
    )
    weights = [torch.load(path) for path in sorted(directory.glob("?.pt"))]
    return rank_0_lines, rank_1_lines, weights


def parse_ratio(line):
    return float(re.search(r"sent ([\d.]+)x fewer bytes in 6 steps", line)[1])


@pytest.mark.parametrize(
    ("wrap", "flags", "min_ratio"),
    [
        (DDP, ["--bits", "3"], 8),
        (f"{DDP}\nmodel = torch.compile(model, backend='eager')", ["--bits=3"], 8),
        (f"model = torch.compile(model, backend='eager')\n{DDP}", ["--bits=3"], 8),
        (f"{FSDP}\nmodel[0].compile(backend='eager')", ["--bits=3", "--weight-bits=6"], 5),
        ("from torch.distributed._composable import replicate\nreplicate(model)", ["--bits=3"], 8),
        (FSDP, ["--bits", "3", "--weight-bits", "6"], 5),
        (BLOCKS, ["--bits", "3", "--weight_bits", "6", "--exclude", "0.bias"], 5),
    ],
    ids=[
        "ddp",
        "compiled",
        "compiled inside ddp",
        "compiled fsdp",
        "replicate",
        "fsdp",
        "fsdp without a root",
    ],
)
def test_a_script_is_compressed_and_totals_are_logged(tmp_path, wrap, flags, min_ratio):
    (start, *steps, summary), rank_1_lines, weights = launch_script(tmp_path, wrap, *QUANT, *flags)
    assert "gradient values to 3 bits" in start
    assert steps == rank_1_lines == ["stepped"] * 6
    assert parse_ratio(summary) > min_ratio and len(weights) == 2 and all_equal(weights)


def test_launcher_finds_scaler_and_allows_single_rank_evaluation(tmp_path):
    """A scale that doubles in every step changes no bit, if the residual is rescaled too."""
    evaluation = "\nwith torch.no_grad():\n    dist.get_rank() or model(torch.ones(96))"
    plain, scaled = (
        launch_script(tmp_path, wrap, *QUANT)[2] for wrap in (DDP, SCALER + DDP + evaluation)
    )
    assert all_equal([*plain, *scaled])


SPAWN_SCRIPT = """
import sys, torch.distributed as dist, torch.multiprocessing as mp, train

def rank_main(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
    train.main()

if __name__ == "__main__":
    mp.spawn(rank_main, nprocs=2)
"""


def test_spawned_ranks_are_compressed(tmp_path):
    write_script(tmp_path, DDP)
    (tmp_path / "spawning.py").write_text(SPAWN_SCRIPT)
    output = launch_command(
        sys.executable, "-m", "vcllm_comm.run", *QUANT, tmp_path / "spawning.py", tmp_path
    )
    assert parse_ratio(output) > 12 and "compressed nothing" not in output


def test_flags_override_the_file(tmp_path):
    (tmp_path / "settings.json").write_bytes(b'\xef\xbb\xbf{"bits": 1, "codec": "quant"}\r\n')
    lines, *_ = launch_script(tmp_path, DDP, "--config", tmp_path / "settings.json", "--bits", "4")
    assert "to 4 bits with software quant" in lines[0]


@pytest.mark.parametrize(
    "hook",
    [
        "import torch.distributed.algorithms.ddp_comm_hooks.default_hooks as hooks\n"
        "model.register_comm_hook(None, hooks.fp16_compress_hook)",
        "model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)",
    ],
    ids=["python", "built-in"],
)
def test_custom_comm_hook_is_not_replaced(tmp_path, hook):
    (start, *steps, end), _, weights = launch_script(tmp_path, f"{DDP}\n{hook}")
    assert "compresses nothing" in start and "custom communication hook" in start
    assert steps == ["stepped"] * 6 and end == "vcllm-comm compressed nothing."
    assert all_equal(weights)


@pytest.mark.parametrize("wrap", [DDP, FSDP], ids=["ddp", "fsdp"])
def test_a_script_that_registers_keeps_its_settings(tmp_path, wrap):
    setup_code = f"{wrap}\nimport vcllm_comm\nvcllm_comm.register(model, bits=6, codec='quant')"
    (start, *_, summary), *_ = launch_script(tmp_path, setup_code, "--bits", "1")
    assert "has registered it itself" in start and re.search(r"at [56]\.\d+ bits", summary)


def test_first_step_warns_if_nothing_is_compressed(tmp_path):
    lines, rank_1_lines, _ = launch_script(tmp_path, "")
    assert "compresses nothing so far" in lines[0] and lines[1:7] == rank_1_lines == ["stepped"] * 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a script"),
        (["absent.py"], "There is no script absent.py"),
        (["--bit", "2", __file__], "Unknown option --bit. Did you mean '--bits'"),
        (["--bits", "40", __file__], "bits must be from"),
        (["--bits", __file__], "Name a script"),
        (["--config", "absent.json", __file__], "Cannot read absent.json"),
    ],
)
def test_invalid_command_exits_with_message(arguments, message):
    with (
        mock.patch.object(sys, "argv", ["run", *arguments]),
        pytest.raises(SystemExit, match=message),
    ):
        launcher.main()


def test_module_keeps_arguments_and_exit_status_without_importing_deepspeed(tmp_path):
    code = "import sys; print(sys.argv[1:], 'deepspeed' in sys.modules); sys.exit(3)"
    (tmp_path / "idle.py").write_text(code)
    arguments = ["--bits", "2", "-m", "idle", "--help", "--", "--bits"]
    result = run_command(sys.executable, "-m", "vcllm_comm.run", *arguments, cwd=tmp_path)
    assert result.returncode == 3 and "['--help', '--', '--bits'] False" in result.stdout
    assert "compressed nothing, because idle built no DeepSpeed engine" in result.stdout


def test_local_steps_under_torchrun_end_with_a_sync_in_flight(tmp_path):
    flags = ["--config", ROOT / "configs/internet.json", "--local-steps", "3"]
    output = launch_command(
        *TORCHRUN, "-m", "vcllm_comm.run", *flags, write_script(tmp_path, DDP), tmp_path
    )
    assert output.count("syncs 2 machines every 3 steps") == 1 and parse_ratio(output) > 20
    assert "Traceback" not in output


def test_under_accelerate_launch(tmp_path):
    """Accelerate starts several ranks only for GPUs, but this script uses only the CPU."""
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    command += ["--num_processes", "2", "--main_process_port", str(find_free_port())]
    script = write_script(tmp_path, DDP)
    output = launch_command(
        *command, "-m", "vcllm_comm.run", "--bits", "2", *QUANT, script, tmp_path
    )
    assert parse_ratio(output) > 12


def test_lightning_starts_its_other_ranks_under_the_launcher(tmp_path):
    flags = ["--bits", "4", *QUANT, "--no-error-feedback", "--exclude", "*.bias"]
    script = ROOT / "scripts/recipes/with_fabric.py"
    unedited = script.read_text().replace("vcllm_comm.register(", "dict(model=")
    (tmp_path / "train.py").write_text(unedited.replace("task.print_report(module, state)", ""))
    environment = {"LOCAL_WORLD_SIZE": "2", "PYTHONPATH": str(script.parent)}
    command = [sys.executable, "-m", "vcllm_comm.run", *flags, "train.py"]
    output = launch_command(*command, cwd=tmp_path, env=environment, timeout=200)
    assert float(re.search(r"sent (\S+)x fewer bytes in 30 steps", output)[1]) > 7


def test_a_sharded_optimizer_is_refused_with_local_steps(tmp_path):
    setup_code = "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero\n"
    setup_code += "torch.optim.SGD = lambda p, lr, sgd=torch.optim.SGD: Zero([*p], sgd, lr=lr)"
    lines, *_ = launch_script(tmp_path, f"{setup_code}\n{DDP}", "--local-steps", "3")
    assert "ZeroRedundancyOptimizer sends weights" in lines[0]


def resume_under_launcher(directory, framework):
    """Run a `trainer_helpers` function under the launcher, with its vcllm-comm calls mocked."""
    import lightning
    import transformers

    class NoOpCallback(
        lightning.Callback if framework == "lightning" else transformers.TrainerCallback
    ):
        state = mock.MagicMock()

    trainer_helpers.set_up_environment()
    AutoRegistrar(trainer_helpers.LOCAL)
    output_directory = trainer_helpers.enter_machine_directory(directory)
    states = []
    train = getattr(trainer_helpers, f"train_with_{framework}")
    unedited = mock.MagicMock()
    unedited.hf.CompressionCallback = unedited.lightning.CompressionCallback = NoOpCallback
    with (
        mock.patch.object(trainer_helpers, "vcllm_comm", unedited),
        mock.patch.object(LocalState, "describe", lambda state: states.append(state) or ""),
    ):
        uninterrupted, resumed = (
            train(output_directory, "ddp", {}, is_resumed).weights for is_resumed in (False, True)
        )
    assert torch.equal(uninterrupted, resumed) and any(
        output_directory.rglob(f"vcllm_rank{dist.get_rank()}.pt")
    )
    assert dist.get_rank() or states[0].stats().compression_ratio > 5
    return uninterrupted


@pytest.mark.parametrize("framework", ["trainer", "lightning", "accelerate"])
def test_unedited_script_saves_and_restores_rank_state(tmp_path, framework):
    assert all_equal(
        run_ranks(
            resume_under_launcher,
            2,
            tmp_path,
            framework,
            before_forking=trainer_helpers.import_frameworks,
        )
    )


def pickle_bound_fit():
    import lightning

    AutoRegistrar({})
    fit = lightning.Trainer(accelerator="cpu", devices=1, logger=False).fit
    assert "lightning.pytorch.trainer.trainer.Trainer.fit" in list_patches()
    assert pickle.loads(pickle.dumps(fit)).__func__ is lightning.Trainer.fit


def test_patched_fit_can_be_the_target_of_a_spawned_process():
    run_ranks(pickle_bound_fit, 1, before_forking=trainer_helpers.import_frameworks)


def wrap_pretrained_model():
    def create_model():
        module = torch.nn.Sequential(
            create_mlp(512, 2).requires_grad_(False), torch.nn.Linear(512, 4)
        )
        module[1].weight.data += dist.get_rank()
        return module

    def create_engine(module):
        config = {"train_micro_batch_size_per_gpu": 1, "vcllm": False}
        return deepspeed.initialize(model=module, config=config)[0]

    deepspeed = releases.load_release()
    AutoRegistrar({})
    for wrap in (DistributedDataParallel, create_engine):
        module = create_model()
        before = read_bytes_at_barrier()
        wrap(module)
        assert 4 * 2048 < read_bytes_at_barrier() - before < 100_000
        assert all_equal(all_gather_objects(flatten_tensors(module.parameters())))
        module = create_model()
        if dist.get_rank():
            module.load_state_dict(module.state_dict())
        with pytest.raises(StateError, match=r"loaded on .*\(rank 1\), and none on"):
            wrap(module)


def test_initial_broadcast_sends_only_differing_tensors_and_protects_loaded_weights(
    network_namespace,
):
    run_ranks(wrap_pretrained_model, 2, isolated=True, before_forking=releases.import_release)
