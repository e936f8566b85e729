import pytest
from msgspec.structs import replace
from snapshots import BUSY, GIB, TRAINING, WAITING

from h5prefetch.cli.status import report
from h5prefetch.cli.table import render


def line_with(text, word):
    (line,) = [line for line in text.splitlines() if word in line]
    return line


def test_figures_align_right_and_words_left():
    table = render(("NAME", "SIZE", "NOTE"), [("a", "1.5 GiB", "direct"), ("画像", 7, "")])
    assert table.splitlines() == ["NAME     SIZE  NOTE", "a     1.5 GiB  direct", "画像        7"]


def test_a_table_without_rows_is_its_header():
    assert render(("A", "B"), []) == "A  B"


def test_names_cannot_disturb_the_terminal():
    assert render(("NAME",), [("a\x1b[2J\n\udce9",)]) == "NAME\n" + r"a\x1b[2J\n\udce9"


@pytest.mark.parametrize("width", [80, 100])
def test_the_report_fits_the_terminal_and_keeps_the_end_of_each_name(width):
    clients = [replace(WAITING, name=WAITING.name * 2), TRAINING]
    text = report(replace(BUSY, clients=clients), width=width)
    assert max(map(len, text.splitlines())) <= width
    assert "camelyon/train/pt-1.h5:images -> cpu" in text


def test_the_report_shows_memory_hits_and_decodes():
    text = report(BUSY)
    assert "6 GiB of 8 GiB" in line_with(text, "Memory")
    assert "25% hits, 4.2 decodes a chunk" in text
    assert "1 GiB of 8 GiB" in line_with(text, "H100")


def test_the_report_says_who_waits_for_whom():
    text = report(BUSY)
    assert "client waits  decoding" in line_with(text, str(WAITING.pid))
    assert "daemon waits  trainer" in line_with(text, f" {TRAINING.pid} ")


def test_rates_run_from_the_snapshot_before():
    later = replace(
        BUSY,
        uptime_seconds=BUSY.uptime_seconds + 2,
        samples=BUSY.samples + 5000,
        bytes_read=BUSY.bytes_read + GIB,
        clients=[replace(WAITING, samples=WAITING.samples + 5000, wait_seconds=41.5)],
    )
    text = report(later, BUSY)
    assert "2,500 samples/s, 0 B/s delivered, 512 MiB/s read" in line_with(text, "Now")
    assert line_with(text, str(WAITING.pid)).split()[4:8] == ["2,500", "75%", "25%", "4.2"]


def test_a_restarted_daemon_is_not_compared_with_the_old_one():
    fresh = replace(BUSY, pid=1, uptime_seconds=0.0, samples=0, devices=[], clients=[])
    text = report(fresh, BUSY)
    assert "Mean    0 samples/s" in text
    assert text.endswith("No clients.")
