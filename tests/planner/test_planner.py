import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planner.simulation import Client, World

from h5prefetch.model.selection import Span
from h5prefetch.planner import events, tuning
from h5prefetch.planner.extents import Extents


@pytest.fixture(autouse=True)
def _small_work(monkeypatch):
    """So that small data has bands of many units, and rounds of many jobs."""
    monkeypatch.setattr(tuning, "UNIT_BYTES", 4096)
    monkeypatch.setattr(tuning, "MOST_JOB_BYTES", 32 << 10)
    monkeypatch.setattr(tuning, "MOST_COPY_BYTES", 32 << 10)
    monkeypatch.setattr(tuning, "DISK_BLOCK_BYTES", 4096)
    monkeypatch.setattr(tuning, "LEAST_JOB_BYTES", 8 << 10)


def add_field(world, rng, rows, width, chunks, bad_rows=()):
    values = rng.integers(0, 1 << 30, (rows, width), np.int32)
    layout, bad = world.store.add(values, chunks, bad_rows)
    return layout, values, bad


def random_field(world, rng, rows):
    width = int(rng.choice([1, 30, 300, 2100]))
    chunks = (int(rng.choice([1, 3, 16])), int(rng.integers(-(-width // 4), width + 1)))
    bad_rows = rng.integers(0, rows, int(rng.random() < 0.3))
    return add_field(world, rng, rows, width, chunks if rng.random() < 0.8 else None, bad_rows)


def columns_of(field, start, stop=None, step=None):
    """A sibling of that field. Only the last chunk of a band is ever bad."""
    layout, values, bad = field
    columns = np.arange(values.shape[1])
    chunks, at = columns // (layout.chunks or values.shape)[1], slice(start, stop, step)
    return layout, values[:, at], bad & (chunks[-1] in chunks[at]), Span(start, stop, step)


def random_client(world, rng, fields, rows, siblings):
    size = int(rng.choice([1, 3, 8]))
    sizes = np.full(25, size) if rng.random() < 0.7 else rng.integers(0, 4 * size, 25)
    chosen = [fields[i] for i in rng.integers(0, len(fields), rng.integers(1, 3))]
    width = chosen[0][1].shape[1]
    for start in rng.integers(0, width, rng.integers(1, 4)).tolist() if siblings else ():
        stop, step = int(rng.integers(start, width)) + 1, int(rng.integers(1, 3))
        chosen.append(columns_of(chosen[0], start, stop, step))
    return Client(
        *(world, chosen, [rng.integers(0, rows, n) for n in sizes]),
        hold=int(rng.integers(1, 4)),
        planned=rng.random() < 0.85,
        step_seconds=float(rng.choice([0, 0.01])),
    )


def run_to_the_end(world, clients, **timing):
    """Fails if a client is left waiting while nothing can change."""
    quiet = 0
    while waiting := [client for client in clients if not client.done]:
        moved = [client.act() for client in waiting]
        for client in waiting:
            client.let_go(keep=1)
        quiet = 0 if any(moved) or world.jobs else quiet + 1
        assert quiet < 4
        if world.jobs and not any(moved):
            world.finish(**timing)


@pytest.mark.parametrize("seed", [*range(30), *range(60, 70)])
def test_values_are_right_and_all_finish_whatever_happens(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "PACKED_APART_ROWS", 8)
    siblings = seed >= 60  # With fewer rows, since checking takes longer with each lane.
    rng = np.random.default_rng(seed)
    budget, rows = int(rng.choice([150, 400, 1500, 6000])) << 10, 20 if siblings else 100
    world = World(budget, threads=int(rng.integers(1, 4)))
    if seed % 3:
        world.add_disk(tmp_path, named=seed % 3 == 1, limit=int(rng.choice([400, 4000])) << 10)
    fields = [random_field(world, rng, rows) for _ in range(3)]
    clients = []
    for _ in range(200):
        live = [client for client in clients if not client.done]
        client, roll = live[rng.integers(len(live))] if live else None, rng.random()
        if client is None or roll < 0.03:
            if world.open(client := random_client(world, rng, fields, rows, siblings)):
                clients.append(client)
        elif roll < 0.045:
            client.let_go(keep=0)
            world.handle(events.Closed(client.window))
        elif roll < 0.06:
            client.skip_ahead()
        elif roll < 0.065:
            world.handle(events.Stalled(client.window))
        elif roll < 0.08:
            world.handle(events.Idled(client.window))
        elif roll < 0.1:
            world.handle(events.Resized(int(budget * rng.choice([0.1, 0.5, 1, 2]))))
        elif roll < 0.105:
            world.damage_disk()
        elif roll < 0.12:
            world.keep_depth(int(rng.choice([2, 8])), tuning.QUICK_AFTER)
        elif roll < 0.2:
            client.let_go(keep=int(rng.integers(2)))
        elif roll < 0.6 and world.jobs:
            world.finish(int(rng.integers(len(world.jobs))), unit_seconds=0.001)
        else:
            client.act()
    run_to_the_end(world, clients)

    for client in clients:
        client.let_go(keep=0)
        world.handle(events.Closed(client.window))
    while world.jobs:
        world.finish()
    budget = world.planner.budget
    assert not budget.windows
    assert budget.used == world.planner.cache.bytes <= budget.asked


def shuffled(rng, rows, batch, epochs):
    return list(np.concatenate([rng.permutation(rows) for _ in range(epochs)]).reshape(-1, batch))


@pytest.mark.parametrize(("step_seconds", "most"), [(0, 5), (0.2, 5.6)])
def test_a_quarter_of_the_data_takes_few_decodes(step_seconds, most):
    rng = np.random.default_rng(0)
    world = World(1280 * 4096 // 4 * 4, check=False)
    field = add_field(world, rng, 1280, 4096, (320, 16))
    client = Client(world, [field], shuffled(rng, 1280, 16, 2), step_seconds=step_seconds)
    assert world.open(client)
    run_to_the_end(world, [client], unit_seconds=0.0015)
    assert 4 <= world.store.decodes / (4 * 256) / 2 <= most


@pytest.mark.parametrize("budget", [320 << 10, 8 << 20])
@pytest.mark.parametrize("chunks", [(8, 512), (4, 64)], ids=["one a band", "many units"])
@pytest.mark.parametrize("disk", [False, True])
def test_fields_over_the_same_chunks_decode_them_as_often_as_one(budget, chunks, disk, tmp_path):
    def decodes(*slices):
        rng, world = np.random.default_rng(0), World(budget, check=False)
        if disk:
            world.add_disk(tmp_path, named=False, limit=8 << 20)
        field = add_field(world, rng, 256, 512, chunks)
        siblings = [columns_of(field, *each) for each in slices]
        client = Client(world, siblings, shuffled(rng, 256, 8, 1))
        assert world.open(client)
        run_to_the_end(world, [client])
        return world.store.decodes

    assert decodes((0, None, 3), (1, None, 3), (2, None, 3)) <= 1.2 * decodes((0,))


def test_the_first_batch_waits_only_for_its_own_bands_while_the_disk_takes_the_rows(tmp_path):
    rng, world = np.random.default_rng(0), World(12 << 20, check=False)
    world.add_disk(tmp_path, named=False, limit=128 << 20)
    field = add_field(world, rng, 1024, 4096, (8, 4096))
    client = Client(world, [field], shuffled(rng, 1024, 8, 1))
    assert world.open(client)
    assert not client.window.lanes[0].span
    while not client.act():
        world.finish()
    assert world.store.decodes <= 2 * 8
    run_to_the_end(world, [client])
    assert world.store.decodes == 1024 // 8


def test_a_window_whose_slots_have_shrunk_fills_its_share_again():
    """Slots shrink when another loader joins, and must not go on taking the room of large ones."""
    rng, world = np.random.default_rng(0), World(5 << 20, check=False)
    field = add_field(world, rng, 1280, 4096, (320, 64))
    batches = [rng.integers(0, 1280, size) for size in [8] + [16] * 20 + [8] * 200]
    client = Client(world, [field], batches)
    assert world.open(client)
    while client.wanted < 100:
        if not client.act() and world.jobs:
            world.finish()
        client.let_go(keep=1)
    client.act()
    assert len(client.window.slots) * field[1][:8].nbytes > 0.8 * client.window.grant


def test_slow_storage_takes_buffers_from_the_window_until_it_turns_quick():
    rng, world = np.random.default_rng(0), World(4 << 20, threads=1)
    field = add_field(world, rng, 1280, 4096, (320, 32))
    client = Client(world, [field], shuffled(rng, 1280, 16, 1))
    assert world.open(client)

    def shares_after(depth, jobs):
        world.keep_depth(depth, jobs)
        client.act()
        return world.planner.budget.buffer_limit, client.window.grant

    buffers, grant = quick = shares_after(3, tuning.SLOW_AFTER - 1)
    assert shares_after(2, 1) == shares_after(3, tuning.SLOW_AFTER - 1) == quick
    slow = shares_after(3, 1)
    assert slow[0] > buffers
    assert slow[1] < grant
    assert shares_after(2, tuning.QUICK_AFTER - 1) == slow
    assert shares_after(2, 1) == quick
    run_to_the_end(world, [client])


def test_storage_is_found_slow_again_after_a_loader_left_while_it_turned_quick():
    rng, world = np.random.default_rng(0), World(4 << 20, threads=1)
    field = add_field(world, rng, 1280, 4096, (320, 32))
    for _ in range(2):
        client = Client(world, [field], shuffled(rng, 1280, 16, 1))
        assert world.open(client)
        world.keep_depth(3, tuning.SLOW_AFTER)
        assert world.planner.budget.slow_storage
        world.keep_depth(2, tuning.QUICK_AFTER - 1)
        world.handle(events.Closed(client.window))


def test_data_that_fits_is_decoded_once_for_all_clients():
    rng = np.random.default_rng(0)
    world = World(2 << 20)
    field = add_field(world, rng, 256, 1024, (16, 256))
    clients = [Client(world, [field], shuffled(rng, 256, 8, 2)) for _ in range(4)]
    assert all(map(world.open, clients))
    run_to_the_end(world, clients)
    assert world.store.decodes == 16 * 4


def test_four_jobs_decode_little_more_than_one_with_a_quarter_of_their_budget():
    def decodes(budget, jobs):
        rng, world = np.random.default_rng(0), World(budget, check=False)
        field = add_field(world, rng, 640, 4096, (160, 64))
        clients = [Client(world, [field], shuffled(rng, 640, 8, 1)) for _ in range(jobs)]
        assert all(map(world.open, clients))
        run_to_the_end(world, clients)
        return world.store.decodes

    assert decodes(2560 << 10, jobs=4) <= 1.25 * decodes(640 << 10, jobs=1)


def test_a_job_that_starts_a_moment_later_shares_the_first_decodes():
    rng, world = np.random.default_rng(0), World(10 << 20, check=False)
    field = add_field(world, rng, 1280, 4096, (320, 16))
    first, second = (Client(world, [field], shuffled(rng, 1280, 4, 1)) for _ in range(2))
    assert world.open(first)
    assert world.open(second)
    for client in (first, first, second, second):
        client.act()
    while not (first.wanted and second.wanted):
        world.finish()
        for client in (first, second):
            client.wanted or client.act()
    assert world.store.decodes < 1.3 * 4 * 256


def test_all_threads_share_the_wanted_slot_and_the_next_but_no_later_one(monkeypatch):
    monkeypatch.setattr(tuning, "MOST_JOB_BYTES", 4 << 20)
    monkeypatch.setattr(tuning, "MOST_COPY_BYTES", 4 << 20)
    rng = np.random.default_rng(0)
    world = World(32 << 20, check=False)
    field = add_field(world, rng, 48, 256 << 10, None)
    client = Client(world, [field], shuffled(rng, 48, 4, 1))
    assert world.open(client)
    client.act()
    assert [client.window.writers(client.window.slots[number]) for number in range(3)] == [2, 2, 1]


def test_a_shuffle_does_not_push_its_own_rows_out_of_the_cache():
    rng = np.random.default_rng(0)
    world = World(32 << 20, check=False)
    field = add_field(world, rng, 512, 32768, (1, 32768))
    client = Client(world, [field], shuffled(rng, 512, 4, 2), planned=True)
    client.window.epoch_samples = 16  # A short window, which leaves the rest to the cache.
    assert world.open(client)
    run_to_the_end(world, [client])
    assert world.store.decodes < 2 * 512 - 100


def test_a_cache_in_constant_use_still_makes_way_for_a_newcomer():
    rng = np.random.default_rng(0)
    world = World(2 << 20)
    hot = add_field(world, rng, 320, 1024, (320, 1024 // 16))
    reader = Client(world, [hot], shuffled(rng, 320, 2, 20))
    assert world.open(reader)
    while reader.wanted < 20:
        if not reader.act():
            world.finish()
        reader.let_go(keep=0)
    large = add_field(world, rng, 256, 4096, (16, 256))
    newcomer = Client(world, [large], shuffled(rng, 256, 64, 1))
    assert world.open(newcomer)
    while not newcomer.act():
        assert not reader.done
        reader.act()
        reader.let_go(keep=0)
        if world.jobs:
            world.finish()


def test_the_least_recently_used_band_goes_first():
    rng = np.random.default_rng(0)
    world = World(1 << 20)
    field = add_field(world, rng, 64, 4096, (8, 4096))

    def decodes(*bands):
        before = world.store.decodes
        for band in bands:
            client = Client(world, [field], [np.array([8 * band])], planned=False)
            assert world.open(client)
            run_to_the_end(world, [client])
            world.handle(events.Closed(client.window))
        return world.store.decodes - before

    assert decodes(*range(8)) == 8
    oldest, second, *rest = range(8 - len(world.planner.cache.entries), 8)
    assert decodes(oldest) == 0
    assert decodes(0) == 1
    assert decodes(oldest, *rest, 0) == 0
    assert decodes(second) == 1


@given(st.lists(st.integers(-8, 8)))
def test_extents_never_overlap_and_join_again(steps):
    extents, taken = Extents(32), []
    for step in steps:
        if step > 0 and (start := extents.take(step)) is not None:
            assert all(start + step <= other or other + size <= start for other, size in taken)
            taken.append((start, step))
        elif step <= 0 and taken:
            extents.give(*taken.pop(step % len(taken)))
    for extent in taken:
        extents.give(*extent)
    assert extents.take(32) == 0
