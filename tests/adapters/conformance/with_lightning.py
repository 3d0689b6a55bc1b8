import lightning
import torch
from lightning.pytorch.loggers import CSVLogger


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 1)

    def training_step(self, batch):
        self.log("loss", loss := self.net(batch).square().mean())
        return loss

    def validation_step(self, batch):
        self.log("error", self.net(batch).abs().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train():
    lightning.seed_everything(0)
    loaders = [torch.utils.data.DataLoader(torch.randn(24, 3), 4, shuffle) for shuffle in (True, False)]
    trainer = lightning.Trainer(
        max_epochs=2, accelerator="cpu", logger=CSVLogger("logs"), log_every_n_steps=1
    )
    trainer.fit(Regression(), *loaders)
    trainer.save_checkpoint("agent.ckpt")


def load():
    assert Regression.load_from_checkpoint("agent.ckpt").net.weight.shape == (1, 3)
