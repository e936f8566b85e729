"""A Lightning `Trainer` takes a `Loader` as it is."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from h5prefetch import Loader

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch.tolist()))
        return (self.weight * batch).mean()

    def validation_step(self, batch):
        assert batch.max() < 30

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(("sampled", "limit"), [(False, 1.0), (True, 1.0), (False, 4)])
def test_a_trainer_resumes_from_any_checkpoint(data, tmp_path, sampled, limit):
    def make():
        sampler = torch.utils.data.DistributedSampler(data, 1, 0) if sampled else None
        return Loader(data, 25 if limit == 1 else 10, not sampled, sampler, output="torch")

    def fit(*callbacks, checkpoint=None):
        model = Recorder()
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            limit_train_batches=limit,
            callbacks=list(callbacks),
            logger=False,
            enable_checkpointing=bool(callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model, make(), Loader(data.subset(range(30)), 10, output="torch"), None, checkpoint)
        return model.seen

    whole = fit(
        ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
        ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1),
    )
    plain, expected = make(), []
    for epoch in range(3):
        plain.set_epoch(epoch)
        expected += [(epoch, batch.tolist()) for batch in plain][:4]
    assert whole == expected
    for name, done in {"epoch=0": 4, "step=2": 2, "step=4": 4, "step=7": 7}.items():
        assert fit(checkpoint=tmp_path / f"{name}.ckpt") == whole[done:], name
