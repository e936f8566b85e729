"""Random programs: what a user, and bad luck, can do to a few loaders over one dataset."""

import contextlib
import copy
import itertools
import json
import os
from collections import Counter

import numpy as np
import psutil

from differential.fields import Damaged, Samples
from differential.files import REWRITES, Files
from differential.loops import ORDERS, Changed, Loop, shard
from differential.service import MIB, SETTINGS
from h5prefetch import Error

MOST_LOOPS = 3
MOST_KEPT = 200
AMPLE_BUDGET = 128 * MIB
"""A smaller one may refuse a loader or a batch, and is then raised."""


class Program:
    def __init__(self, chance, service, folder, address):
        self.chance, self.service, self.counts = chance, service, Counter()
        self.files = Files(chance, folder)
        twin = copy.deepcopy(chance)
        self.samples = Samples(chance, self.files, address, service.socket)
        self.nodes = [self.samples]
        """The same samples, through each daemon."""
        if service.neighbour:
            self.nodes.append(Samples(twin, self.files, address, service.neighbour.socket))
            # Until it has been used, a dataset's first loader takes it as it was when it was made.
            with contextlib.suppress(MemoryError):  # A small budget may refuse it, as any step.
                self.nodes[1].data[[]]
        self.loops, self.kept, self.errors = [], [], []

    def choose(self):
        return self.chance.choices(list(STEPS), list(STEPS.values()))[0]

    def loop(self):
        """One of the open loops, or a new one."""
        while not self.loops:
            open_loader(self)
        return self.chance.choice(self.loops)

    def new_loop(self, order, saved=None, samples=None):
        samples = samples or self.chance.choice(self.nodes)
        self.loops.append(Loop(self.chance, samples, self.files, order, saved))
        del self.loops[:-MOST_LOOPS]

    def take(self, loop, count, keep=False):
        """False if the loop has come to its end."""
        try:
            for _ in range(count if len(loop.order) else 0):
                self.check(*loop.take(), keep)
        except Changed:
            self.loops.remove(loop)
        except MemoryError as error:
            self.loops.remove(loop)
            self.refused(error)
        return loop in self.loops

    def check(self, batch, expected, keep):
        if expected is None:
            self.errors.append(batch)
            self.counts["errors"] += 1
            return
        self.counts["values"] += self.samples.compare(batch, expected)
        if keep and len(self.kept) < MOST_KEPT:
            self.kept.append((batch, expected))
        else:
            _scribble(batch)

    def refused(self, error):
        if not isinstance(error, Error) or self.service.budget >= AMPLE_BUDGET:
            raise error
        self.counts["refusals"] += 1
        self.service.resize(2 * self.service.budget)


def _scribble(values):
    """A batch is private, so this may not show in any other."""
    if isinstance(values, list | tuple):
        for each in values:
            _scribble(each)
    elif isinstance(values, np.ndarray):
        values[...] = 1


def open_loader(program):
    program.new_loop(program.chance.choice(ORDERS)(program.chance, program.samples.numbers))


def iterate(program):
    program.take(program.loop(), program.chance.choice([1, 3, 20]))


def iterate_and_keep(program):
    program.take(program.loop(), program.chance.choice([1, 5, 40]), keep=True)


def run_an_epoch(program):
    loop = program.loop()
    program.take(loop, min(len(loop.order), 300))


def take_turns(program):
    open_loader(program)
    for _ in range(30):
        program.take(program.loop(), 1)


def run_as_ranks(program):
    """One on each node, of a job whose other ranks never start."""
    for samples in program.nodes:
        program.new_loop(shard(program.chance, samples.numbers), samples=samples)
    for _ in range(30):
        program.take(program.loop(), 1)


def break_out(program):
    loop = program.loop()
    program.take(loop, 1)
    loop.iterator = None


def set_epoch(program):
    loop = program.loop()
    loop.set_epoch(program.chance.randrange(4))
    program.take(loop, 2)


def go_back(program):
    loop = program.loop()
    saved, described = loop.save(), loop.described
    # An epoch that began meanwhile may have found new chunks or offsets, which a state refuses.
    if program.take(loop, program.chance.randint(0, 5)) and loop.described is described:
        loop.load(saved)
        program.take(loop, 6)


def resume_in_a_new_loader(program):
    loop = program.loop()
    (state, place), described = loop.save(), loop.described
    program.take(loop, 2)
    if described is program.files.contents:  # A state refuses new chunks or offsets.
        program.new_loop(loop.order, (json.loads(json.dumps(state)), place))
        program.take(program.loops[-1], 4)


def close_loader(program):
    loop = program.loop()
    loop.loader.close()
    loop.iterator = None


def drop_loader(program):
    program.loops.remove(program.loop())


def read_by_index(program):
    chance, samples = program.chance, program.samples
    if not samples.numbers:
        return
    indices = chance.indices(len(samples.numbers), chance.choice([1, 5, 60]))
    try:
        expected = samples.expected(program.files.contents, [samples.numbers[i] for i in indices])
    except Damaged:
        expected = None
    try:
        batch = samples.data[indices]
    except MemoryError as error:
        program.refused(error)
    except OSError as error:
        if expected is not None:
            raise
        program.check(error, None, keep=True)
    else:
        assert expected is not None, f"samples {indices} came from a damaged chunk"
        program.check(batch, expected, keep=chance.one_in(2))


def let_go(program):
    """Kept batches have outlived whatever happened since, and must not have changed."""
    while program.kept:
        program.check(*program.kept.pop(), keep=False)
    program.errors.clear()


def rewrite_a_file(program):
    files, chance = program.files, program.chance
    files.write(chance.randrange(len(files.names)), chance.choice(REWRITES))


_MODES = itertools.count()


def touch_metadata(program):
    """This is no change to a file.

    The mode is a new one. To a daemon that was away, the same one again looks like `cp -p`.
    """
    files, chance = program.files, program.chance
    os.chmod(files.folder / chance.choice(files.names), 0o600 | next(_MODES) % 0o44)


def kill_the_daemon(program):
    daemon = program.chance.choice([program.service, program.service.neighbour or program.service])
    daemon.kill()
    daemon.start()


def kill_its_workers(program):
    for worker in program.service.workers():
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()


def resize_the_budget(program):
    program.service.resize(program.chance.choice(SETTINGS["cache"]["host"]))


STEPS = {
    open_loader: 4,
    iterate: 12,
    iterate_and_keep: 6,
    run_an_epoch: 6,
    take_turns: 3,
    run_as_ranks: 2,
    break_out: 8,
    set_epoch: 3,
    go_back: 4,
    resume_in_a_new_loader: 4,
    close_loader: 2,
    drop_loader: 2,
    read_by_index: 6,
    let_go: 2,
    rewrite_a_file: 2,
    touch_metadata: 1,
    kill_the_daemon: 1,
    kill_its_workers: 0.5,
    resize_the_budget: 2,
}
"""Each with its weight."""
