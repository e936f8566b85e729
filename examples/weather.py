"""Forecast the temperature at two levels from the two steps before, over yearly netCDF files.

    python examples/weather.py "era5/*.nc" --test-from 2019

The files need a variable `t` of (time, level, latitude, longitude), packed or not.
"""

import argparse

import torch

from h5prefetch import Dataset, Field, Loader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files")
parser.add_argument("--test-from", type=int, default=2019, metavar="YEAR")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()


def steps(span, window=range(3)):
    options = {"axis": "time", "window": window, "continuous": True, "unpack": True}
    return Dataset(args.files, Field("t", select={"level": [500, 850]}, span=span, **options))


past, future = slice(None, str(args.test_from - 1)), slice(str(args.test_from), None)
figures = steps(past, window=None).statistics()
model = torch.nn.Conv2d(4, 2, 3, padding=1)
optimizer = torch.optim.Adam(model.parameters(), 0.01)


def error(batch):  # (sample, step, level, latitude, longitude)
    scaled = ((batch - figures.mean) / figures.std).nan_to_num()
    return (model(scaled[:, :2].flatten(1, 2)) - scaled[:, 2]).square().mean()


train = Loader(steps(past), 16, shuffle=True, output="torch")
test = Loader(steps(future), 16, output="torch")
for epoch in range(args.epochs):
    for batch in train:
        optimizer.zero_grad()
        error(batch).backward()
        optimizer.step()
    with torch.no_grad():
        print(f"epoch {epoch}: test error {sum(map(error, test)) / len(test):.3f}")
