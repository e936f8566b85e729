"""Tell cell types from gene counts, over AnnData files whose genes and types may differ.

    python examples/cells.py "atlas/*.h5ad" --label cell_type

The files need a sparse `X` by row, and that categorical column in `obs`.
"""

import argparse

import torch

from h5prefetch import Dataset, Field, Loader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files")
parser.add_argument("--label", default="cell_type")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

label = f"obs/{args.label}"
cells = Dataset(args.files, (Field("X", sparse=True, dtype="float32"), label))
labelled = cells.subset(Dataset(args.files, label)[:] >= 0)
train, test = labelled.split([0.8, 0.2])
(genes,), types = cells.spec[0].shape, cells.spec[1].categories

weights = torch.zeros(genes, len(types), requires_grad=True)
optimizer = torch.optim.Adam([weights], 0.01)
train = Loader(train, 256, shuffle=True, output="torch")
test = Loader(test, 256, output="torch")
for epoch in range(args.epochs):
    for counts, labels in train:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(counts.log1p() @ weights, labels).backward()
        optimizer.step()
    with torch.no_grad():
        right = sum(((counts.log1p() @ weights).argmax(1) == own).sum() for counts, own in test)
    print(f"epoch {epoch}: {right / len(test.dataset):.0%} right among {len(types)} types")
