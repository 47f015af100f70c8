"""A packed model's memory, perplexity and speed, beside bf16, bitsandbytes' NF4 and HQQ's int4."""

import gc
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))

import vcllm_comm
from benchmarks.report import Row, format_table
from benchmarks.runner import create_parser
from support import usage
from support.workloads import language, pretrained
from vcllm_comm import cli

_PEERS = {"nf4": "NF4", "hqq": "HQQ int4"}
_PARTS = ("memory", "quality", "speed")
_COLUMNS = ("Peak, MB", "Weights, MB", "Perplexity", "LoRA step, s", "New token, s")
_NEW_TOKENS = 8
_PROMPT_TOKENS = 16
_HQQ_GROUP_SIZE = 64


def load_model(method: str, name: str, dtype: torch.dtype) -> "transformers.PreTrainedModel":
    """`method` is "unpacked", a key of `_PEERS`, or a packed file's path."""
    transformers.utils.logging.disable_progress_bar()
    from_pretrained = partial(transformers.AutoModelForCausalLM.from_pretrained, name, dtype=dtype)
    if method == "unpacked":
        return from_pretrained()
    if method == "nf4":
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
        return from_pretrained(quantization_config=config, device_map="cpu")
    if method == "hqq":
        model = from_pretrained()
        _quantize_with_hqq(model, dtype)
        return model
    return vcllm_comm.hf.load_packed(Path(method), dtype=dtype)


def _quantize_with_hqq(model: nn.Module, dtype: torch.dtype) -> None:
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    config = BaseQuantizeConfig(nbits=4, group_size=_HQQ_GROUP_SIZE)
    for name in [n for n, module in model.named_modules() if isinstance(module, nn.Linear)]:
        if pretrained.is_in_a_layer(name):
            layer = HQQLinear(model.get_submodule(name), config, compute_dtype=dtype, device="cpu")
            model.set_submodule(name, layer)


@torch.no_grad()
def measure_memory(method: str, name: str, tiny_method: str, tiny_name: str) -> Row:
    """Return the process's peak memory while it loads the model in bf16 and generates.

    The weights' size is that peak minus a tiny model's, which covers the libraries and kernels.
    """
    peaks = []
    for source in ((tiny_method, tiny_name), (method, name)):
        _generate_tokens(load_model(*source, torch.bfloat16), torch.arange(_PROMPT_TOKENS)[None], 2)
        gc.collect()
        peaks.append(usage.read_memory_mb("VmHWM"))
    return {"Peak, MB": peaks[1], "Weights, MB": peaks[1] - peaks[0]}


def measure_quality(method: str, name: str, windows: torch.Tensor) -> Row:
    model = load_model(method, name, torch.float32)
    return {
        "Perplexity": pretrained.compute_perplexity(lambda tokens: model(tokens).logits, windows)
    }


def measure_speed(method: str, name: str, tokens: torch.Tensor, repeat_count: int) -> Row:
    """Return the median seconds in fp32 for a new token, and for a LoRA step on `tokens`."""
    import peft

    model = load_model(method, name, torch.float32)
    prompt = tokens[:1, :_PROMPT_TOKENS]
    with torch.no_grad():
        model(prompt)
        first_token_seconds, total_seconds = (
            _time_median(partial(_generate_tokens, model, prompt, count), repeat_count)
            for count in (1, 1 + _NEW_TOKENS)
        )
    row = {"New token, s": (total_seconds - first_token_seconds) / _NEW_TOKENS}
    if method != "hqq":  # PEFT accepts HQQ's layers only if transformers loaded them.
        lora = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
        row["LoRA step, s"] = _time_median(
            lambda: lora(tokens, labels=tokens).loss.backward(), repeat_count
        )
    return row


def _generate_tokens(
    model: "transformers.PreTrainedModel", prompt: torch.Tensor, token_count: int
) -> None:
    lengths = {"min_new_tokens": token_count, "max_new_tokens": token_count}
    mask = torch.ones_like(prompt)
    model.generate(prompt, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)


def _time_median(function: Callable[[], object], repeat_count: int) -> float:
    seconds = []
    for _ in range(repeat_count):
        started = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - started)
    return median(seconds)


def _run_in_new_process(measure: Callable[[], Row]) -> Row:
    """Spawn instead of forking, so that the peak memory excludes this process's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure).result()


def _pack_model(source: str, target: Path, *flags: str) -> str:
    cli.main(["pack", source, str(target), "--quiet", *flags])
    return str(target)


def _save_tiny_model(name: str, directory: Path) -> str:
    """Save a model of the same architecture as `name`, with negligible weights."""
    config = transformers.AutoConfig.from_pretrained(name)
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config.update({key: size for key, size in sizes.items() if hasattr(config, key)})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(directory)
    return str(directory)


def main() -> None:
    parser = create_parser(__doc__, has_output=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="%(default)s")
    parser.add_argument("--bits", type=float, nargs="+", default=[3.5], help="default: 3.5")
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=list(_PEERS))
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens; default: 16")
    parser.add_argument("--tokens", type=int, default=2048, help="per LoRA step; default: 2048")
    parser.add_argument("--repeats", type=int, default=3, help="of each timing; default: 3")
    arguments = parser.parse_args()
    name = arguments.model
    tokens = pretrained.load_model_and_tokens(name, language.read_text(arguments.text))[1]
    windows = pretrained.sample_windows(tokens, 512, arguments.windows)
    batch = pretrained.sample_windows(tokens, 511, max(1, arguments.tokens // 512))

    table = []
    with tempfile.TemporaryDirectory() as directory:
        tiny_name = _save_tiny_model(name, Path(directory, "tiny"))
        packed_tiny = _pack_model(tiny_name, Path(directory, "tiny.vcllm"), "--equal-bits")
        # Each entry is a label, the method for the model, and the method for the tiny model.
        cases = [("Unpacked", "unpacked", "unpacked")]
        cases += [(_PEERS[peer], peer, peer) for peer in arguments.peers]
        for bits in dict.fromkeys(arguments.bits):
            path = _pack_model(name, Path(directory, f"{bits}.vcllm"), "--bits", str(bits))
            cases.append((f"Packed, --bits {bits:g}", path, packed_tiny))
        for label, method, tiny_method in cases:
            measurements = {
                "memory": partial(measure_memory, method, name, tiny_method, tiny_name),
                "quality": partial(measure_quality, method, name, windows),
                "speed": partial(measure_speed, method, name, batch, arguments.repeats),
            }
            row: Row = {}
            for part in arguments.parts:
                row |= _run_in_new_process(measurements[part])
            print(label, row, file=sys.stderr, flush=True)
            table.append([label, *(f"{row[key]:.5g}" if key in row else "" for key in _COLUMNS)])
    print(format_table(["Weights", *_COLUMNS], table))


if __name__ == "__main__":
    main()
