"""Frameworks take `DataLoader` as they take torch's, and a `Loader` works or says what to use."""

import os
import sys

import framework_programs as programs
import pytest
import torch
from dropin_classes import make_file
from framework_programs import DATASETS, PROGRAMS, recorder, trainer, writer
from lightning.pytorch.callbacks import ModelCheckpoint

from h5prefetch import DataLoader, Dataset, Index, Loader

pytestmark = [pytest.mark.usefixtures("daemon"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def h5(tmp_path_factory):
    return make_file(tmp_path_factory.mktemp("frameworks") / "data.h5")


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_one_rank(h5, program, dataset):
    programs.check(program, dataset, h5)


@pytest.mark.parametrize("program", [programs.lightning_predict, programs.accelerate])
def test_a_rebuilt_loader_has_foresight_in_its_workers(h5, program):
    programs.check(program, "class", h5, num_workers=2)


@pytest.mark.timeout(300)
def test_two_ranks(h5, run_script):
    launch = "from torch.distributed.run import main; main()"
    where = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    job = run_script(launch, *where, "--local-addr=127.0.0.1", programs.__file__, h5, env=env)
    assert job.finish()[0].count("checked") == 2


def resumed(make, folder):
    """The steps of an unbroken run, and of one that goes on from the middle of its second epoch."""
    runs = []
    for checkpoint in (None, folder / "step=6.ckpt"):
        torch.manual_seed(0)
        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=6)
        fit = trainer(saver, max_epochs=3, enable_checkpointing=True).fit
        fit(model := recorder(), make(), ckpt_path=checkpoint)
        runs.append(model.seen)
    return runs


@pytest.mark.parametrize("dataset", DATASETS)
def test_lightning_resumes_in_mid_epoch_as_with_torchs_loader(h5, tmp_path, dataset):
    theirs, ours = (
        resumed(lambda kind=kind: kind(DATASETS[dataset](h5), 24, True), tmp_path / kind.__module__)
        for kind in (torch.utils.data.DataLoader, DataLoader)
    )
    assert ours == theirs
    assert [step[:3] for step in ours[1]] == [step[:3] for step in ours[0][6:]]


@pytest.fixture
def loader(h5):
    return Loader(DATASETS["declared"](h5), 24, True, output="torch")


def test_a_loader_resumes_under_a_schedule_that_counts_its_steps(h5, tmp_path):
    whole, rest = resumed(
        lambda: Loader(DATASETS["declared"](h5), 24, True, output="torch"), tmp_path
    )
    assert len(whole) == 12
    assert rest == whole[6:]


def test_a_loader_tells_a_prediction_writer_where_to_find_indices(h5, loader):
    with pytest.raises(ValueError, match=r"Index\(\).*h5prefetch.DataLoader"):
        trainer(writer()).predict(recorder(), loader)
    indexed = Loader(Dataset(h5, {"x": "x", "index": Index()}), 24, output="torch")
    assert len(trainer(writer()).predict(recorder(), indexed)) == 4


def test_a_loader_tells_accelerate_how_to_skip(loader):
    with pytest.raises(ValueError, match=r"load_state_dict.*h5prefetch\.DataLoader"):
        programs.accelerate(lambda: loader)
    assert not hasattr(loader, "prefetch_factor")


def test_a_loader_tells_keras_what_to_use(loader):
    with pytest.raises(ValueError, match=r"h5prefetch\.DataLoader"):
        programs.keras(lambda **_: loader)
