"""A small network under Lightning.

keepstep run -n 2 --dir runs/pl -- python -m keepstep.jobs.examples.lightning_trainer --output out
"""

import argparse
import hashlib
import os
import time
from typing import Any

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import keepstep.lightning


class Regression(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, batch_s: float) -> None:
        super().__init__()
        self.batch_s = batch_s
        self.net = nn.Sequential(
            nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1)
        )

    def training_step(self, batch: Any) -> torch.Tensor:
        time.sleep(self.batch_s)
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch: Any) -> None:
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", required=True, help="for Lightning's own checkpoints")
    parser.add_argument("--directory", help="for keepstep's, if there is no supervisor")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--step-time", type=float, default=0, help="seconds of pretend GPU work")
    args = parser.parse_args()

    lightning.seed_everything(0)
    x = torch.randn(180, 8)
    data = TensorDataset(x, x.sum(1, keepdim=True).sin())
    model = Regression(args.step_time / 2)
    trainer = lightning.Trainer(
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        max_steps=args.steps,
        accumulate_grad_batches=2,
        default_root_dir=args.output,
        enable_progress_bar=False,
    )
    keepstep.lightning.attach(trainer, directory=args.directory)
    trainer.fit(model, DataLoader(data, batch_size=4, shuffle=True), DataLoader(data, 90))

    if trainer.is_global_zero:
        held = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
        print("digest", hashlib.sha256(held).hexdigest()[:16])


if __name__ == "__main__":
    main()
