"""Each framework over torch's loader and over ours, which must make no difference to it.

As a script it runs them all, on however many ranks a launcher has started.
"""

import os
import sys
import tempfile

os.environ.update(KERAS_BACKEND="torch", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import torch
from dropin_classes import WIDTH, Lazy
from torch.utils import data as td

import h5prefetch

RANKS = int(os.environ.get("WORLD_SIZE", 1))
STRATEGY = "ddp" if RANKS > 1 else "auto"
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Users(Lazy):
    def __getitem__(self, index):
        return {"x": self.file["x"][index]}


DATASETS = {"class": Users, "declared": lambda path: h5prefetch.Dataset(path, {"x": "x"})}


def rows(batch):
    return (batch["x"][:, 0] // WIDTH).long().tolist()


def recorder():
    import lightning

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            batches = batch if isinstance(batch, list) else [batch]
            rate = self.lr_schedulers().get_last_lr()
            self.seen.append((self.current_epoch, self.global_step, rate, [*map(rows, batches)]))
            return self.weight * batches[0]["x"].mean()

        def predict_step(self, batch):
            return rows(batch)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            steps = self.trainer.estimated_stepping_batches
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    return Recorder()


def trainer(*callbacks, **options):
    import lightning

    options = {"enable_checkpointing": False, "max_epochs": 2, **QUIET, **options}
    return lightning.Trainer(
        accelerator="cpu", devices=RANKS, strategy=STRATEGY, callbacks=list(callbacks), **options
    )


def writer():
    from lightning.pytorch.callbacks import BasePredictionWriter

    class Writer(BasePredictionWriter):
        def __init__(self):
            super().__init__()
            self.seen = []

        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            self.seen.append((prediction, indices))

    return Writer()


def lightning_fit(make):
    from lightning.pytorch.utilities import CombinedLoader

    model = recorder()
    trainer().fit(model, CombinedLoader([make(), make(batch_size=16)], "max_size_cycle"))
    return model.seen


def lightning_predict(make):
    trainer(callback := writer()).predict(recorder(), make(shuffle=False))
    assert all(prediction == indices for prediction, indices in callback.seen)
    return callback.seen


def fabric(make):
    import lightning

    launched = lightning.Fabric(accelerator="cpu", strategy=STRATEGY, devices=RANKS)
    launched.launch()
    loader = launched.setup_dataloaders(make())
    return [rows(batch) for _ in range(2) for batch in loader]


def accelerate(make):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(make())
    return [
        rows(batch)
        for each in (loader, accelerator.skip_first_batches(loader, 2))
        for batch in each
    ]


def hugging_face(make):
    import transformers

    seen, loader = [], make()

    class Model(torch.nn.Linear):
        def forward(self, x):
            seen.append(rows({"x": x}))
            return {"loss": super().forward(x).mean()}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(loader)

    with tempfile.TemporaryDirectory() as folder:
        options = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, num_train_epochs=2, **options)
        Trainer(Model(WIDTH, 1), arguments, train_dataset=loader.dataset).train()
    return seen


def keras(make):
    import keras

    seen = []

    def collate(samples):
        seen.append(rows(batch := td.default_collate(samples)))
        return batch["x"], batch["x"][:, :1]

    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(1)])
    model.compile("adam", "mae")
    model.fit(make(collate_fn=collate), epochs=3, verbose=0, shuffle=False)
    assert int(model.optimizer.iterations) == 3 * 4
    return seen


PROGRAMS = [lightning_fit, lightning_predict, fabric, accelerate, hugging_face, keras]


def check(program, dataset, path, **fixed):
    made, results = [], []
    for kind in (td.DataLoader, h5prefetch.DataLoader):

        def make(kind=kind, **options):
            options = {"batch_size": 24, "shuffle": True, **fixed, **options}
            made.append(kind(DATASETS[dataset](path), **options))
            return made[-1]

        torch.manual_seed(0)
        results.append(program(make))
    assert results[0]
    assert results[0] == results[1], program.__name__
    # Whatever the framework has made of the loader, the user's own has the figures.
    assert made[-1].stats()["served"] == 1, (program.__name__, made[-1].stats())


if __name__ == "__main__":
    for each in PROGRAMS:
        for name in DATASETS:
            check(each, name, sys.argv[1])
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    print("checked", flush=True)
