"""`h5prefetch run` puts this folder on PYTHONPATH, so that every Python of the job starts here.

That covers ranks which the script starts by itself. Nothing is imported before the script imports
torch, since scripts set variables first that torch and h5py read only once.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _AfterTorch:
    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                _begin()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _begin() -> None:
    # The script may start a Python of another environment.
    if importlib.util.find_spec("h5prefetch") is not None:
        importlib.import_module("h5prefetch.cli.verdict").begin()


def _run_the_hidden_one() -> None:
    """The `sitecustomize` that this Python would have had."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_hidden_one()
