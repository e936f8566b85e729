"""A Lightning `Trainer` takes a `Loader` as it is."""

import lightning
import pytest
import torch
from daemons import id_file
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader

from h5prefetch import Dataset, Loader

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        batch = batch[-1] if isinstance(batch, list) else batch
        self.seen.append((self.current_epoch, batch.tolist()))
        return (self.weight * batch).mean()

    def validation_step(self, batch):
        assert batch.max() < 30

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(train, validation=None, folder=None, checkpoint=None, **options):
    """The batches of three epochs. `folder` gets a checkpoint for every step and epoch."""
    model, savers = Recorder(), []
    if folder:
        savers.append(ModelCheckpoint(folder, "{epoch}", save_top_k=-1))
        savers.append(ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1))
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=savers,
        logger=False,
        enable_checkpointing=bool(savers),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(model, train, validation, None, checkpoint)
    return model.seen


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("limit", [1.0, 4])
def test_a_trainer_resumes_from_any_checkpoint(data, tmp_path, sampled, limit):
    def make():
        sampler = torch.utils.data.DistributedSampler(data, 1, 0) if sampled else None
        return Loader(data, 25 if limit == 1 else 10, not sampled, sampler, output="torch")

    def run(**options):
        validation = Loader(data.subset(range(30)), 10, output="torch")
        return fit(make(), validation, limit_train_batches=limit, **options)

    whole = run(folder=tmp_path)
    plain, expected = make(), []
    for epoch in range(3):
        plain.set_epoch(epoch)
        expected += [(epoch, batch.tolist()) for batch in plain][:4]
    assert whole == expected
    for name, done in {"epoch=0": 4, "step=2": 2, "step=4": 4, "step=7": 7}.items():
        assert run(checkpoint=tmp_path / f"{name}.ckpt") == whole[done:], name


def test_each_pass_of_a_cycled_loader_has_its_own_order(data, tmp_path):
    def make():
        long = Loader(data.subset(range(60)), 10, output="torch")
        short = Loader(data.subset(range(20)), 10, True, output="torch")
        return CombinedLoader([long, short], "max_size_cycle")

    whole = fit(make(), folder=tmp_path)
    orders = {(*whole[at][1], *whole[at + 1][1]) for at in range(0, len(whole), 2)}
    assert [sorted(order) for order in orders] == [list(range(20))] * 9
    for name, done in {"epoch=0": 6, "step=6": 6, "step=8": 8, "step=9": 9}.items():
        assert fit(make(), checkpoint=tmp_path / f"{name}.ckpt") == whole[done:], name


def test_a_trainer_goes_on_after_a_file_was_added(daemon, tmp_path):
    def make(**options):
        return Loader(Dataset(tmp_path / "*.h5", "y"), 10, True, output="torch", **options)

    id_file(tmp_path / "1.h5", 30)
    fit(make(), folder=tmp_path)
    id_file(tmp_path / "2.h5", 20, first=30)
    with pytest.raises(ValueError, match=r"30 samples.*has 50.*strict_resume=False"):
        fit(make(), checkpoint=tmp_path / "step=4.ckpt")
    rest = fit(make(strict_resume=False), checkpoint=tmp_path / "step=4.ckpt")
    assert [epoch for epoch, _ in rest] == [1] * 4 + [2] * 5
    assert sorted(n for _, batch in rest[4:] for n in batch) == list(range(50))
