"""Lightning trains a 3-D segmenter on patches with a Dice loss, and validates it on whole volumes."""

import lightning
import torch
from options import args
from torch import nn
from torch.utils.data import DataLoader


def block(before, after, stride=1):
    return nn.Sequential(nn.Conv3d(before, after, 3, stride, 1), nn.InstanceNorm3d(after, affine=True), nn.PReLU())


class Segmenter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.top, self.out = block(2, 24), nn.Sequential(block(48, 24), nn.Conv3d(24, 5, 1))
        self.bottom = nn.Sequential(block(24, 56, 2), block(56, 56), nn.ConvTranspose3d(56, 24, 2, 2))

    def training_step(self, volumes):
        top = self.top(volumes)
        chances = self.out(torch.cat([top, self.bottom(top)], 1)).softmax(1)
        truth = nn.functional.one_hot((volumes[:, 0] * 4.9).long(), 5).movedim(-1, 1)
        return 1 - (2 * (chances * truth).sum((2, 3, 4)) / (chances + truth).sum((2, 3, 4))).mean()

    def validation_step(self, volumes):
        self.log("dice", 1 - self.training_step(volumes))

    def configure_optimizers(self):
        return torch.optim.RAdam(self.parameters())


patches = DataLoader(torch.rand(args.steps // 4 * args.batch_size, 2, 56, 56, 56), args.batch_size)
trainer = lightning.Trainer(
    max_epochs=2,
    precision="bf16-mixed",
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Segmenter(), patches, DataLoader(torch.rand(2, 2, 96, 128, 128)))
