"""Every name that a release's manual shows keeps its spelling and parameters."""

import inspect
import pkgutil
import re

import pytest

from helpers import ROOT
from vcllm_comm import cli, run

RELEASED = {
    "Config": "bits codec backend error_feedback start_step exclude weight_bits state_dtype "
    "adaptive local_steps sync_delay outer_lr outer_momentum outer_boost offload coordinator "
    "min_machines",
    "Config.from_dict": "options",
    "Config.from_file": "path",
    **dict.fromkeys(
        ["ConfigError", "EngineError", "ExchangeError", "PacketError", "StateError"], ""
    ),
    "HookState": "model config grad_scaler",
    **{
        f"{state}.{method}": arguments
        for state in ("SyncMethod", "HookState", "LocalState", "fsdp.ShardedState")
        for method, arguments in (
            ("close", "self"),
            ("load_state_dict", "self state_dict"),
            ("state_dict", "self"),
            ("stats", "self"),
            ("step", ""),
            ("shared_weights", "self"),
            ("synchronize", "self"),
        )
    },
    "LayerStats": "values relative_error carried_error",
    "Stats": "overall_ratio engine steps compressed_steps bytes_sent bytes_received "
    "local_bytes_sent other_bytes_sent "
    "uncompressed_bytes bits_per_value relative_error carried_error exact_fallbacks "
    "encode_seconds decode_seconds transfer_seconds stall_seconds machines drift outer_step "
    "outer_trust late_machine layers",
    "Stats.compression_ratio": "",
    "SyncMethod.seed": "",
    "Stats.as_dict": "self prefix layers",
    "all_reduce": "tensor group bits codec backend",
    "broadcast": "model src group bits exclude identical codec backend",
    "compress": "tensor bits codec backend noise",
    "decompress": "data device backend max_values",
    "hook": "state bucket",
    "register": "model grad_scaler optimizer options",
    "deepspeed.CompressedBackend": "mpu config",
    "deepspeed.CompressedBackend.compressed_allreduce": "self buffer worker_error server_error "
    "local_rank",
    "deepspeed.enable": "",
    "deepspeed.initialize": "args kwargs",
    "fsdp.register": "model grad_scaler optimizer options",
    "pipeline.CompressedStage": "args bits gradient_bits codec backend kwargs",
    "pipeline.CompressedStage.exact": "self",
    "pipeline.CompressedStage.stats": "self",
    "hf.CompressedCache": "bits exact_tokens block_tokens codec backend offload",
    "hf.CompressedCache.from_bytes": "data device",
    "hf.CompressedCache.memory": "self",
    "hf.CompressedCache.receive": "src group device",
    "hf.CompressedCache.send": "self dst group",
    "hf.CompressedCache.to_bytes": "self",
    "hf.load_packed": "path device dtype model_class",
    "hf.load_tokenizer": "path",
    **dict.fromkeys(["hf.CompressionCallback", "lightning.CompressionCallback"], "bits options"),
    **dict.fromkeys(["hf.CompressionCallback.state", "lightning.CompressionCallback.state"], ""),
    "accelerate.register": "accelerator model bits options",
    "run.main": "",
}
"""Each name under `vcllm_comm`, and its parameters in order."""


FLAGS = {
    "bench": "--bits --json --machines --megabits --parameters --round-trip-ms --step-seconds",
    "coordinator": "--bind",
    "doctor": "--gpu --require",
    "pack": "--bits --codec --device --equal-bits --exclude",
    "selftest": "--gpu",
    "unpack": "",
}
RECEIVERS = {
    "vcllm_comm.": "",
    "state.": "SyncMethod.",
    "engine.vcllm.": "SyncMethod.",
    "stats().": "Stats.",
    "cache.": "hf.CompressedCache.",
    "CompressedCache.": "hf.CompressedCache.",
    "stage.": "pipeline.CompressedStage.",
    "Config.": "Config.",
}
"""How the manual writes an object, and its prefix in `RELEASED`."""


@pytest.mark.parametrize("name", RELEASED)
def test_released_name_keeps_its_parameters(name):
    target = pkgutil.resolve_name(f"vcllm_comm.{name}")
    if not (released := RELEASED[name].split()):
        return
    parameters = inspect.signature(target).parameters
    assert [key for key in parameters if key in released] == released
    for index, parameter in enumerate(parameters.values()):
        if parameter.name not in released and parameter.kind is not parameter.VAR_KEYWORD:
            assert parameter.default is not parameter.empty, f"{parameter} needs a default"
            assert parameter.kind is parameter.KEYWORD_ONLY or index >= len(released), parameter


def read_flags(main, capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main([*arguments, "--help"])
    assert exit_info.value.code == 0
    return set(re.findall(r"--[a-z-]+", capsys.readouterr().out))


@pytest.mark.parametrize("command", FLAGS)
def test_command_keeps_its_flags(command, capsys):
    assert set(FLAGS[command].split()) <= read_flags(cli.main, capsys, command)


def test_launcher_has_a_flag_for_each_setting(capsys, monkeypatch):
    def launch(arguments):
        monkeypatch.setattr("sys.argv", ["run", *arguments])
        run.main()

    names = ["config", *RELEASED["Config"].split()]
    assert {f"--{name.replace('_', '-')}" for name in names} <= read_flags(launch, capsys)


def test_every_name_in_the_manual_is_pinned():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "".join(page.read_text() for page in pages if page.stem != "development")
    fields = {f"{name}.{field}" for name in RELEASED for field in RELEASED[name].split()}
    pinned = {*RELEASED, *fields, "run"}
    for receiver, prefix in RECEIVERS.items():
        names = re.findall(rf"(?<![\w./]){re.escape(receiver)}(\w+(?:\.\w+)*)", text)
        assert names, receiver
        assert {prefix + name for name in names} <= pinned

    # The first column of each table of settings or metrics.
    tables = re.findall(r"^\| (Setting|Metric) \|.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    assert len(tables) == 4
    for heading, rows in tables:
        prefix = "Config" if heading == "Setting" else "Stats"
        first_column = " ".join(row.split("|")[1] for row in rows.splitlines())
        assert {f"{prefix}.{name}" for name in re.findall(r"`(\w+)`", first_column)} <= pinned
