import io

import pytest
from daemons import id_file

from h5prefetch import Dataset, read
from h5prefetch.model import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


PASSES = {
    "reading": lambda path: read(path, "x"),
    "statistics": lambda path: Dataset(path, "x").statistics(),
}


@pytest.mark.parametrize("label", PASSES)
@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_a_long_pass_shows_a_bar_only_on_a_terminal(daemon, file, monkeypatch, label, stream):
    id_file(file, 96, 1 << 14, chunks=(8, 1 << 14), compression="lzf")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", stderr := stream())
    PASSES[label](file)
    shown = stderr.getvalue()
    assert (f"h5prefetch: {label}: " in shown and "%" in shown) if stream is Terminal else not shown
