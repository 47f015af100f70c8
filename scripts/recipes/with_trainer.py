"""torchrun --standalone --nproc-per-node 2 scripts/recipes/with_trainer.py"""

import task
import transformers

import vcllm_comm

options = transformers.TrainingArguments(
    "results/trainer",
    use_cpu=task.ON_CPU,
    max_steps=task.STEPS,
    per_device_train_batch_size=task.BATCH_SIZE,
    learning_rate=3e-3,
    save_strategy="no",
)
compression = vcllm_comm.hf.CompressionCallback(bits=2)
trainer = transformers.Trainer(
    task.Model(), options, train_dataset=task.create_examples(), callbacks=[compression]
)
trainer.train()
task.print_report(trainer.model, compression.state)
