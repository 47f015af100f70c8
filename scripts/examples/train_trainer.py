"""Fine-tune a causal model with Hugging Face's Trainer, DeepSpeed and vcllm-comm.

torchrun --standalone --nproc-per-node 2 scripts/examples/train_trainer.py
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))

import vcllm_comm
from support.workloads.engine import import_deepspeed
from support.workloads.language import CONTEXT, read_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m", help="default: %(default)s")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument(
        "--config", default=Path(__file__).parents[2] / "configs/deepspeed/trainer.json"
    )
    parser.add_argument("--out", default="results/trainer", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    arguments = parser.parse_args()
    import_deepspeed()

    vcllm_comm.deepspeed.enable()  # The only change that vcllm-comm needs.

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = read_text(arguments.text).decode(errors="replace")
    windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, CONTEXT, CONTEXT)
    options = transformers.TrainingArguments(
        arguments.out,
        deepspeed=str(arguments.config),
        # Without this, Accelerate runs each CPU rank as a single-process job.
        use_cpu=not torch.cuda.is_available(),
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        logging_steps=10,
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32),
        options,
        train_dataset=[{"input_ids": window, "labels": window} for window in windows],
    )
    trainer.train()
    if trainer.is_world_process_zero():
        stats = trainer.model_wrapped.vcllm.stats()
        print(f"{stats.steps} steps, on {stats.compression_ratio:.1f}x fewer bytes")


if __name__ == "__main__":
    main()
