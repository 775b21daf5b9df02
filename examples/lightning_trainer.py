"""Fits a small network to made-up data with Lightning. It resumes from `out` if that has a checkpoint."""

import os

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 1)
        )

    def training_step(self, batch, batch_idx):
        x, y = batch
        return nn.functional.mse_loss(self.net(x), y)

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", nn.functional.mse_loss(self.net(x), y))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


L.seed_everything(0)
x = torch.randn(896, 16)
y = x[:, :1] * x[:, 1:2] + torch.randn(896, 1)
# Lightning does not save the state of the random generators, so a resumed run would shuffle differently.
train_loader = DataLoader(TensorDataset(x[:640], y[:640]), batch_size=64)
val_loader = DataLoader(TensorDataset(x[640:], y[640:]), batch_size=256)

best = ModelCheckpoint(dirpath="out", monitor="val_loss")
last = ModelCheckpoint(dirpath="out", filename="last", enable_version_counter=False)
trainer = L.Trainer(default_root_dir="out", max_epochs=20, callbacks=[best, last])
resume_from = "out/last.ckpt" if os.path.exists("out/last.ckpt") else None
trainer.fit(Regressor(), train_loader, val_loader, ckpt_path=resume_from)
print("best checkpoint:", os.path.relpath(best.best_model_path))
