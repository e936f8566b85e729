"""Two checked epochs of an ID file. A command, if one is given, runs in the middle of the first."""

import json
import subprocess
import sys

import h5prefetch

path, *interruption = sys.argv[1:]
data = h5prefetch.Dataset(path, ("x", "y"))
with h5prefetch.Loader(data, 32, shuffle=True) as loader:
    for _ in range(2):
        seen = []
        for x, y in loader:
            assert (x == y[:, None]).all()
            seen += y.tolist()
            if interruption and len(seen) > len(data) // 2:
                subprocess.run(interruption.pop(), shell=True, check=True)
        assert sorted(seen) == list(range(len(data)))
    print(json.dumps(loader.stats()))
