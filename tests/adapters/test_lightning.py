"""Lightning under both import names. The trainers ask for DDP on four devices, and get hvdrl."""

import copy
import functools
import importlib
import os
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, random_split

import hvdrl
from hvdrl.data.pace import RAMP
from tests.support import tracking
from tests.support.models import assert_distinct, assert_same_everywhere, joined, mlp, samples
from tests.support.processes import WITHOUT_HVDRL, hvdrl_run, write_script
from tests.support.watching import every_step_compared, rates_at_each_step

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(many workers|smaller than the logging|LeafSpec).*"),
]
on_ranks = functools.partial(pytest.mark.ranks, usual=["mpi2"])


def lightning():
    return importlib.import_module("lightning.pytorch")


def trainer_of(pl, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    several = {"strategy": "ddp", "devices": 4, "accelerator": "cpu"}
    return pl.Trainer(**several | quiet | {"max_epochs": 1, "enable_model_summary": False} | options)


def module_of(pl, dtype=torch.float64, **methods):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen = mlp(3, 4, 1, dtype=dtype), []
            self.automatic_optimization = "manual" not in methods

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    return type("Module", (Module,), methods)()


def manual_step(self, batch):
    for scale, optimizer in enumerate(self.optimizers(), 1):
        optimizer.zero_grad()
        self.manual_backward((self.net(batch) - scale).square().mean())
        self.clip_gradients(optimizer, 0.1, "norm")
        optimizer.step()


def clip_by_hand(self, optimizer):
    for param in self.parameters():
        param.grad.clamp_(-0.01, 0.01)


RECIPES = {
    "clipped and accumulated": ({"gradient_clip_val": 0.05, "accumulate_grad_batches": 2}, {}),
    "clipped by hand": ({}, {"on_before_optimizer_step": clip_by_hand}),
    "manual, with two optimizers": (
        {},
        {
            "manual": True,
            "training_step": manual_step,
            "configure_optimizers": lambda self: [
                torch.optim.SGD(self.net[n].parameters(), 0.1) for n in (0, 2)
            ],
        },
    ),
}


@on_ranks(2, 3)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_ranks_take_the_steps_of_one_process(package, recipe):
    pl, (options, methods) = importlib.import_module(package), RECIPES[recipe]
    model, twin = module_of(pl, **methods), module_of(pl, **methods)
    twin.load_state_dict(model.state_dict())
    trainer = trainer_of(pl, **options)
    with every_step_compared(at_least=3):
        trainer.fit(model, iter([samples(step, 3) for step in range(6)]))
    assert (trainer.world_size, trainer.num_devices, trainer.model) == (hvdrl.size(), hvdrl.size(), model)

    @hvdrl.main_only
    def alone():
        one = trainer_of(
            pl, strategy="auto", devices=1, plugins=pl.plugins.environments.LightningEnvironment(), **options
        )
        one.fit(twin, iter([joined(step, 3) for step in range(6)]))
        return twin.state_dict()

    torch.testing.assert_close(model.state_dict(), alone(), rtol=0, atol=1e-9)


@on_ranks(2)
@pytest.mark.parametrize("scaled", [False, True], ids=["bfloat16", "float16 with a scaler"])
def test_mixed_precision(scaled):
    pl = lightning()
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    precision = (
        {"plugins": pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)}
        if scaled
        else {"precision": "bf16-mixed"}
    )
    batches = [samples(step, 3, dtype=torch.float32) for step in range(4)]

    def training_step(self, batch, batch_idx):
        overflow = scaled and (batch_idx, hvdrl.rank()) == (1, 1)
        return self.net(batch).float().square().mean() * (1e30 if overflow else 1)

    with every_step_compared() as steps:
        model = module_of(pl, torch.float32, training_step=training_step)
        trainer_of(pl, gradient_clip_val=1.0, **precision).fit(model, iter(batches))
    assert (len(steps), scaler.get_scale()) == ((3, 2.0) if scaled else (4, 4.0))


@on_ranks(2, 3, via=["mpi"])
@pytest.mark.parametrize("sync_dist", [False, True])
@pytest.mark.parametrize("options", [{}, {"strategy": "auto", "devices": 1}], ids=["ddp", "one device"])
def test_each_sample_is_seen_once_and_metrics_are_those_of_all(options, sync_dist):
    import torchmetrics

    pl, rows = lightning(), torch.arange(23.0).double()

    class Data(pl.LightningDataModule):
        def prepare_data(self):
            torch.rand(5)  # Only rank 0 draws these.

        def setup(self, stage):
            self.parts = random_split(TensorDataset(torch.arange(30.0).double()), [23, 7])

        def train_dataloader(self):
            return {"vis": DataLoader(self.parts[0], 4, shuffle=True), "lang": DataLoader(rows, 4)}

        def val_dataloader(self):
            return DataLoader(self.parts[1], 2)

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch["vis"][0].tolist(), batch["lang"].tolist()))
        return self.net(batch["lang"][:, None].expand(-1, 3)).mean()

    def validation_step(self, batch):
        self.log("total", batch[0].sum(), reduce_fx="sum", sync_dist=sync_dist)
        self.log("mean", batch[0].mean(), batch_size=len(batch[0]), sync_dist=sync_dist)
        self.log("largest", batch[0].max(), reduce_fx="max", sync_dist=sync_dist)
        self.metric.update(batch[0])
        self.log("metric", self.metric)

    model, data = module_of(pl, training_step=training_step, validation_step=validation_step), Data()
    model.metric = torchmetrics.SumMetric()
    trainer = trainer_of(pl, max_epochs=2, **options)
    trainer.fit(model, data)
    seen, held_out = [step for rank in hvdrl.gather(model.seen) for step in rank], data.parts[1].indices
    for epoch in (0, 1):
        assert sorted(x for at, vis, _ in seen if at == epoch for x in vis) == sorted(data.parts[0].indices)
        assert sorted(x for at, _, lang in seen if at == epoch for x in lang) == rows.tolist()
    found = [trainer.callback_metrics[name].item() for name in ("total", "mean", "largest", "metric")]
    assert found == pytest.approx([sum(held_out), sum(held_out) / 7, max(held_out), sum(held_out)])


@on_ranks(2)
def test_ranks_with_their_own_data_stop_together_and_leave_one_checkpoint():
    pl = lightning()

    def validation_step(self, batch):
        self.log("score", [1.0, 2.0, 2.0, 2.0, 2.0][self.current_epoch] + hvdrl.rank(), sync_dist=True)

    def stop_on_one_rank(self, *args):
        self.trainer.should_stop = (hvdrl.rank(), self.global_step) == (1, 8)

    def fit(**arguments):
        model = module_of(pl, validation_step=validation_step, on_train_batch_end=stop_on_one_rank)
        best = pl.callbacks.ModelCheckpoint(monitor="score", mode="max")
        callbacks = [best, pl.callbacks.EarlyStopping("score", patience=1, mode="max")]
        logger = pl.loggers.CSVLogger(".")
        trainer = trainer_of(pl, max_epochs=5, callbacks=callbacks, logger=logger, enable_checkpointing=True)
        own = DataLoader(samples(0, 3, count=6 + 4 * hvdrl.rank()), 2)
        assert_distinct(next(iter(own)))
        trainer.fit(model, own, DataLoader(torch.zeros(1)), **arguments)
        assert_same_everywhere(model)
        return trainer.global_step, best

    steps, best = fit()
    assert (steps, best.best_model_score.item()) == (8, 2.5)
    assert [str(path) for path in Path().rglob("*.ckpt")] == [
        "lightning_logs/version_0/checkpoints/epoch=1-step=6.ckpt"
    ]
    assert os.listdir("lightning_logs") == ["version_0"]
    with pytest.warns(UserWarning, match="dirpath has changed"):
        assert fit(ckpt_path=best.best_model_path if hvdrl.is_main() else "on another host.ckpt")[0] == 8


@on_ranks(2, via=["mpi"])
@pytest.mark.filterwarnings("ignore:No optimizer stepped")
def test_all_gather_carries_gradients():
    strategy = trainer_of(lightning()).strategy
    own = torch.tensor([1.0 + hvdrl.rank()], requires_grad=True)
    gathered = strategy.all_gather(own, sync_grads=True)
    (gathered[:, 0] * torch.tensor([1.0, 10.0]) * (1 + hvdrl.rank())).sum().backward()
    assert (gathered.tolist(), own.grad.item()) == ([[1.0], [2.0]], [3.0, 30.0][hvdrl.rank()])


@on_ranks(2, via=["mpi"])
@pytest.mark.parametrize("options", [{"strategy": "fsdp"}, {"sync_batchnorm": True}], ids=str)
def test_what_needs_torch_distributed_is_refused(options):
    with pytest.raises(hvdrl.UnsupportedError, match=r"strategy fsdp cannot|sync_batchnorm=True needs"):
        trainer_of(lightning(), **options)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples(0, 3, count=8))


@on_ranks(2, via=["mpi"], job=False)
def test_a_stream_is_not_divided():
    pl = lightning()

    @hvdrl.distribute(batch="split")
    def fit():
        trainer_of(pl).fit(module_of(pl), DataLoader(Stream(), batch_size=4))

    with pytest.raises(hvdrl.UnsupportedError, match=r"cannot divide the batches .* it is a stream"):
        fit()


@on_ranks(2, 3, via=["mpi"])
@pytest.mark.parametrize("written_for", ["ddp", "one process"])
def test_each_prediction_is_made_once_unless_the_script_expects_them_all(written_for):
    pl = lightning()

    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            torch.save(torch.cat(predictions), f"part_{trainer.global_rank}.pt")

    options = {} if written_for == "ddp" else {"strategy": "auto", "devices": 1}
    trainer = trainer_of(pl, callbacks=[] if written_for == "one process" else [Writer("epoch")], **options)
    rows = trainer.predict(
        module_of(pl, predict_step=lambda self, batch: batch), DataLoader(range(13), batch_size=4)
    )
    trainer.strategy.barrier()
    if written_for != "one process":
        rows = [torch.load(path) for path in Path().glob("part_*.pt")]
    assert sorted(torch.cat(rows).tolist()) == list(range(13))


@on_ranks(2, via=["mpi"])
def test_each_fold_is_split_alike():
    pl, folds = lightning(), []
    for _ in range(2):
        folds.append(torch.randperm(16))
        trainer_of(pl).fit(module_of(pl), DataLoader(joined(0, 3, count=8)[folds[-1][:8]], batch_size=2))
    assert_same_everywhere(folds)


@on_ranks(2, via=["gloo"], usual=[], warn_after=60)
def test_a_rank_validates_for_longer_than_gloos_limit():
    pl = lightning()
    model = module_of(pl, validation_step=lambda self, batch: time.sleep(32 * hvdrl.rank()))
    trainer = trainer_of(pl, num_sanity_val_steps=0, val_check_interval=2)
    trainer.fit(model, DataLoader(samples(0, 3, count=6), 2), DataLoader(torch.zeros(1)))
    assert trainer.global_step == 3
    assert_same_everywhere(model)


SCRIPT = """
import os, sys, torch, pytorch_lightning as pl

class Model(pl.LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(3, 1)

    def training_step(self, batch):
        if os.environ.get("SIGNAL_AT") == str(self.global_step) and self.global_rank == 1:
            os.kill(os.getpid(), 15)
        loss = self.net(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)

if __name__ == "__main__":
    trainer = pl.Trainer(strategy="ddp", devices=4, max_epochs=3, accumulate_grad_batches=2, log_every_n_steps=1)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(32, 3), 2))
"""


@pytest.mark.slow
def test_an_unedited_script_is_preempted_and_resumes(launch, folder):
    command = [*hvdrl_run(2), "--checkpoint-dir", "saves", "--checkpoint-every", "4"]
    command.append(write_script(folder, SCRIPT))
    first = launch(*command, tracking=True, env={"SIGNAL_AT": "3", "COLUMNS": "400"})
    assert (first.code, "SIGTERM ended the job at step 4" in first.err) == (143, True), first
    assert (
        "4 per rank, 8 per step (2, accumulated 2 times)" in first.out + first.err
    )  # Its progress bar takes stderr.
    assert f"models      {folder}/lightning_logs/version_0/checkpoints" in first.out + first.err
    second = launch(*command, tracking=True)
    assert (second.code, "at step 4, from" in second.out + second.err) == (0, True), second
    (run,) = tracking.runs(folder)
    assert (run.info.status, run.data.params["lightning.lr"]) == ("FINISHED", "0.1")
    assert [step for step, _ in tracking.curve(folder, run, "loss")] == list(range(12))
    files = [tracking.artifact(run, "model.ckpt"), folder / "saves/loop1-step000000012/lightning.ckpt"]
    files += folder.glob("lightning_logs/version_0/checkpoints/*.ckpt")
    load = "from train import Model; print({Model.load_from_checkpoint(f).net.bias.item() for f in sys.argv[1:]})"
    loaded = launch(sys.executable, "-c", WITHOUT_HVDRL + load, *files)
    assert (loaded.code, len(files), loaded.out.count(",")) == (0, 3, 0), loaded


def with_schedule(length):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, length(self.trainer))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return module_of(lightning(), configure_optimizers=configure_optimizers)


@on_ranks(2, via=["mpi"], sooner=True)
def test_sooner_divides_the_trainers_counts():
    trainer = trainer_of(lightning(), max_steps=20, max_epochs=None)
    with rates_at_each_step() as used:
        trainer.fit(
            with_schedule(lambda trainer: trainer.estimated_stepping_batches), DataLoader(samples(0, 3, 0))
        )
    assert (trainer.global_step, trainer.max_steps) == (10, 20)
    assert [*used.values()] == [
        pytest.approx([0.1 * (1 - step / 10) * (1 + step / RAMP) for step in range(10)])
    ]


@on_ranks(2, via=["mpi"], sooner=True)
def test_sooner_refuses_what_it_cannot_see():
    model, loader = with_schedule(lambda trainer: 20), DataLoader(samples(0, 3, 0))
    with pytest.raises(hvdrl.UnsupportedError, match="a scheduler with interval='step'"):
        trainer_of(lightning()).fit(model, loader)
    model = module_of(lightning(), configure_optimizers=lambda self: torch.optim.SGD(self.net.parameters()))
    model.target = copy.deepcopy(model.net)
    with pytest.raises(hvdrl.UnsupportedError, match="the updates of the target network target"):
        trainer_of(lightning()).fit(model, loader)
