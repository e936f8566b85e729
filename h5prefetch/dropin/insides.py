"""Checks that torch and h5py still have what we hook, whatever their versions."""

import inspect
import operator
import sys

_LOADER = "utils.data.dataloader."
_HOOKED = {
    "torch": {
        _LOADER + "_DatasetKind.create_fetcher": "kind dataset auto_collation collate_fn drop_last",
        _LOADER + "_BaseDataLoaderIter._next_index": "self",
        _LOADER + "_SingleProcessDataLoaderIter.__init__": "self loader",
        _LOADER + "_SingleProcessDataLoaderIter._next_data": "self",
        _LOADER + "_MultiProcessingDataLoaderIter.__init__": "self loader",
        _LOADER + "_MultiProcessingDataLoaderIter._next_data": "self",
        _LOADER + "_MultiProcessingDataLoaderIter._reset": "self loader first_iter",
        _LOADER + "_MultiProcessingDataLoaderIter._try_get_data": "self timeout",
    },
    "h5py": {
        "Dataset.__getitem__": "self args new_dtype",
        "Dataset.read_direct": "self dest source_sel dest_sel",
        "Group.__getitem__": "self name",
        "AttributeManager.__init__": "self parent",
    },
}
"""The insides that we stand on, each with its parameters."""


def fault(library: str) -> str:
    """Why this library, which has been imported, is left alone. Empty if it is not."""
    module = sys.modules[library]
    for name, parameters in _HOOKED[library].items():
        try:
            found = " ".join(inspect.signature(operator.attrgetter(name)(module)).parameters)
        except (AttributeError, TypeError, ValueError):
            found = ""
        if found != parameters:
            version = module.__version__
            return f"{library} {version} has changed {name}; see if a newer h5prefetch knows it"
    return ""


def hook_h5py() -> str:
    """Early, so that no forked worker has to, and so that a class's file objects are known."""
    if "h5py" not in sys.modules:
        return ""
    if not (why := fault("h5py")):
        from h5prefetch.dropin import hooks, reader  # noqa: F401

        hooks.install()
    return why
