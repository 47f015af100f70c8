"""Fine-tune LoRA adapters on a packed model: one small GPU per machine, over a slow link.

vcllm-comm pack HuggingFaceTB/SmolLM2-135M model.vcllm --bits 3.5
torchrun --standalone --nproc-per-node 2 scripts/examples/train_packed.py model.vcllm
"""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).parents[1]))

import vcllm_comm
from support.workloads import job, language
from support.workloads.training import are_replicas_identical

_HELD_OUT_WINDOWS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a file from `vcllm-comm pack`")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--out", default="results/adapters", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=256, help="per rank and step; default: 256")
    parser.add_argument("--lr", type=float, default=3e-4, help="default: %(default)s")
    parser.add_argument("--bits", type=float, default=2, help="for the gradients; default: 2")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("launch it with torchrun")
    with job.open_process_group() as device:
        fine_tune(arguments, device)


def fine_tune(arguments: argparse.Namespace, device: torch.device) -> None:
    # Most CPUs multiply 16-bit numbers slowly.
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    try:
        base = vcllm_comm.hf.load_packed(arguments.model, device, dtype=dtype)
    except (OSError, vcllm_comm.PacketError) as error:
        raise SystemExit(str(error)) from None
    tokenizer = vcllm_comm.hf.load_tokenizer(arguments.model)
    text = language.read_text(arguments.text).decode(errors="replace")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=device)
    if len(tokens) < 2 * _HELD_OUT_WINDOWS * arguments.tokens:
        raise SystemExit(f"The text has only {len(tokens)} tokens. Give more, or lower --tokens.")
    windows = tokens.unfold(0, arguments.tokens, arguments.tokens)
    training, held_out = windows[:-_HELD_OUT_WINDOWS], windows[-_HELD_OUT_WINDOWS:]

    adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, adapters)
    wrapped = DistributedDataParallel(model)
    state = vcllm_comm.register(wrapped, bits=arguments.bits, codec="quant")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], arguments.lr)

    def run_steps() -> Iterator[float]:
        generator = torch.Generator().manual_seed(dist.get_rank())
        for _ in range(arguments.steps):
            batch = training[torch.randint(len(training), (1,), generator=generator)]
            optimizer.zero_grad()
            loss = wrapped(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            yield loss.item()

    initial_loss = compute_held_out_loss(model, held_out)
    model.train()
    job.run_with_progress(run_steps(), arguments.steps)
    job.print_on_rank_zero(
        f"Held-out loss {initial_loss:.3f} to {compute_held_out_loss(model, held_out):.3f}, on "
        f"{state.stats().compression_ratio:.1f}x fewer bytes. Replicas are "
        f"{'identical' if are_replicas_identical(model) else 'DIFFERENT'}."
    )
    if dist.get_rank() == 0:
        model.save_pretrained(arguments.out)
        job.print_on_rank_zero(f"The adapters are in {arguments.out}.")


@torch.no_grad()
def compute_held_out_loss(model: torch.nn.Module, windows: torch.Tensor) -> float:
    model.eval()
    return sum(model(row, labels=row).loss.item() for row in windows.split(1)) / len(windows)


if __name__ == "__main__":
    main()
