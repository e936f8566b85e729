import io
import logging
import re
from types import SimpleNamespace

import pytest
from daemons import id_file

from h5prefetch import Dataset, read
from h5prefetch.user import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


class OutStream(io.StringIO):
    """As a notebook's is called."""


PASSES = {
    "reading": lambda path: read(path, "x"),
    "statistics": lambda path: Dataset(path, "x").statistics(),
}


@pytest.mark.parametrize("label", PASSES)
@pytest.mark.parametrize("stream", [Terminal, OutStream, io.StringIO])
def test_a_long_pass_shows_as_a_bar_or_in_the_log(daemon, file, monkeypatch, caplog, label, stream):
    id_file(file, 96, 1 << 14, chunks=(8, 1 << 14), compression="lzf")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_lines", {})
    monkeypatch.setattr("sys.stderr", stderr := stream())
    PASSES[label](file)
    shown, other = stderr.getvalue(), caplog.text
    if stream is io.StringIO:
        shown, other = other, shown
    assert re.search(rf"h5prefetch: {label}: \d+%", shown)
    assert label not in other


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(progress, "_lines", {})
    return clock


def wait(clock, seconds):
    with progress.ProgressBar("opening", "files", "only once") as bar:
        for second in range(seconds):
            bar.update(10 * second, 10 * seconds)
            clock.now += 1


def test_a_log_gets_the_share_and_an_estimate_now_and_then(clock, caplog):
    wait(clock, 2)
    assert not caplog.messages
    wait(clock, 200)
    assert (
        caplog.messages[0] == "opening: 1% of 2,000 files, after 2 s, about 3 min left (only once)"
    )
    assert caplog.messages[6:] == ["opening: done after 3 min"]


def test_the_estimate_counts_down_between_a_workers_steps(clock, monkeypatch):
    monkeypatch.setattr("sys.stderr", stderr := Terminal())
    with progress.ProgressBar("") as bar:
        for second in range(8):
            label = "waiting" if second < 4 else "decoding"
            bar.show(progress.Wait(label, "", "", second // 4, 4, second))
            clock.now += 1
    assert re.findall(r"(\d+) s left", stderr.getvalue()) == ["12", "11", "10", "9"]


def test_a_day_of_slow_batches_fills_no_log(clock, caplog):
    for _ in range(8640):
        wait(clock, 10)
    assert 280 < len(caplog.messages) < 600


def test_the_logger_silences_the_bar_too(clock, caplog, monkeypatch):
    monkeypatch.setattr("sys.stderr", stderr := Terminal())
    with caplog.at_level(logging.ERROR, "h5prefetch"):
        wait(clock, 10)
    assert not stderr.getvalue()
