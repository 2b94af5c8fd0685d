"""A variational autoencoder in Lightning. It validates every third epoch, on larger batches."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(1, 64, 4, 2, 1), nn.LeakyReLU(), nn.Conv2d(64, 128, 4, 2, 1), nn.LeakyReLU()),
            *(nn.Flatten(), nn.Linear(128 * 256, 128)),
        )
        self.decoder = nn.Sequential(
            *(nn.Linear(64, 128 * 256), nn.Unflatten(1, (128, 16, 16)), nn.ConvTranspose2d(128, 64, 4, 2, 1)),
            *(nn.LeakyReLU(), nn.ConvTranspose2d(64, 1, 4, 2, 1)),
        )

    def loss(self, images):
        mean, log_variance = self.encoder(images).chunk(2, 1)
        posterior = torch.distributions.Normal(mean.float(), (log_variance.float() / 2).exp())
        divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0.0, 1.0)).mean()
        return nn.functional.binary_cross_entropy_with_logits(self.decoder(posterior.rsample()), images) + divergence

    def training_step(self, batch, _):
        return self.loss(batch[0])

    def validation_step(self, batch, _):
        self.log("val_loss", self.loss(batch[0]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-4)


images = TensorDataset(torch.rand(64 * 48, 1, 64, 64))
best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="val_loss")
trainer = lightning.Trainer(
    max_epochs=9, precision="16-mixed", accumulate_grad_batches=8, check_val_every_n_epoch=3, callbacks=[best]
)
trainer.fit(model := Autoencoder(), DataLoader(images, 64, shuffle=True), DataLoader(images, 512))
trainer.validate(model, DataLoader(images, 512), ckpt_path="best")
