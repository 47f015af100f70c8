"""torchrun --standalone --nproc-per-node 2 scripts/recipes/with_lightning.py"""

import os

import lightning
import task
import torch

import vcllm_comm


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = task.Model()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return task.create_optimizer(self)


module, compression = Module(), vcllm_comm.lightning.CompressionCallback(bits=2)
lightning.Trainer(
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    callbacks=[compression],
    max_steps=task.STEPS,
    enable_checkpointing=False,
    logger=False,
).fit(module, task.create_loader())
task.print_report(module.model, compression.state)
