"""A random `Loader`, beside a model of where in which epoch it should be."""

from collections import Counter

from differential.fields import Damaged
from h5prefetch import Loader


class Order:
    """A loader's options, and the samples that they give: known ahead, or learnt as they come."""

    def __init__(self, options, numbers, indices=None, batches=None, count=None):
        self.options, self._numbers = options, numbers
        self._epochs = {}
        if batches is None:
            size = options["batch_size"]
            indices = [None] * count if indices is None else indices
            stop = len(indices) - (len(indices) % size if options["drop_last"] else 0)
            batches = [indices[at : at + size] for at in range(0, stop, size)]
        self._known = [[None if i is None else numbers[i] for i in batch] for batch in batches]

    def __len__(self):
        return len(self._known)

    def batch(self, epoch, number):
        """Its samples' numbers, or `None`s for a batch of a shuffle that has not been seen."""
        return self._epoch(epoch)[0][number]

    def learn(self, epoch, number, samples):
        batches, unseen = self._epoch(epoch)
        if None in batches[number]:
            assert len(samples) == len(batches[number]), (samples, batches[number])
            batches[number] = samples
            unseen.subtract(samples)
            assert all(unseen[n] >= 0 for n in samples), f"one of {samples} came twice in an epoch"
        assert samples == batches[number], f"got samples {samples} in place of {batches[number]}"

    def _epoch(self, epoch):
        if epoch not in self._epochs:
            self._epochs[epoch] = list(self._known), Counter(self._numbers)
        return self._epochs[epoch]


def _batching(chance):
    return {"batch_size": chance.choice([1, 2, 7, 16, 40]), "drop_last": chance.one_in(4)}


def sequential(chance, numbers):
    return Order(_batching(chance), numbers, range(len(numbers)))


def shuffle(chance, numbers):
    options = {"shuffle": True, "seed": chance.getrandbits(30)}
    return Order(_batching(chance) | options, numbers, count=len(numbers))


def chunks(chance, numbers):
    options = {"shuffle": "chunks", "shuffle_buffer": chance.choice([2000, "200KiB", "1GiB"])}
    options["seed"] = 0
    return Order(_batching(chance) | options, numbers, count=len(numbers))


def shard(chance, numbers):
    rank, world = chance.randrange(3), 3
    options = {"shard": (rank, world), "even": False, "drop_last": False, "shuffle": True}
    options["seed"] = 0
    return Order(_batching(chance) | options, numbers, count=len(numbers[rank::world]))


def sampler(chance, numbers):
    indices = chance.indices(len(numbers), chance.randint(0, 2 * len(numbers)))
    options = {"sampler": indices, "lookahead": chance.choice([None, None, 0, 3])}
    return Order(_batching(chance) | options, numbers, indices)


def batch_sampler(chance, numbers):
    batches = [chance.indices(len(numbers), chance.randint(1, 30)) for _ in numbers[:40]]
    return Order({"batch_sampler": batches}, numbers, batches=batches)


ORDERS = [sequential, shuffle, shuffle, chunks, shard, sampler, batch_sampler]


class Changed(Exception):
    """The loader has noticed that a file was rewritten, which is the end of it."""


class Loop:
    """Places are pairs of an epoch and a batch's number in it."""

    def __init__(self, chance, samples, files, order, saved=None):
        self.samples, self.files, self.order = samples, files, order
        self.contents = files.contents
        self.described = files.first_contents
        """What the loader's description of the files may still date from."""
        workers = {"transform": list, "num_workers": chance.randint(0, 3)}
        self.loader = Loader(samples.data, **order.options, **workers if chance.one_in(3) else {})
        assert len(self.loader) == len(order), (len(self.loader), len(order))
        self.iterator = None
        self.place = self.upcoming = (0, 0)
        """Where this `for` loop is, and where the next one would begin."""
        self.failed = False
        """A batch that raised counts in a state only once the loop has gone on past it."""
        if saved:
            self.load(saved)

    def save(self):
        epoch, number = self.place
        return self.loader.state_dict(), (epoch, number - self.failed)

    def load(self, saved):
        state, self.place = saved
        self.loader.load_state_dict(state)
        self.iterator, self.upcoming, self.failed = None, self.place, False

    def set_epoch(self, epoch):
        self.iterator = None
        self.loader.set_epoch(epoch)
        if epoch != self.upcoming[0]:
            self.upcoming = epoch, 0

    def take(self):
        """The next batch and its right values, or the error that was due and None."""
        fresh = self.iterator is None
        if fresh:
            self.iterator, self.place = iter(self.loader), self.upcoming
            self.upcoming = self.place[0] + 1, 0
        (epoch, number), stale = self.place, self.contents is not self.files.contents
        # An epoch that begins after a rewrite, and does not refuse it, has the new values.
        contents = self.files.contents if fresh else self.contents
        try:
            batch = next(self.iterator)
        except StopIteration:
            raise AssertionError(f"epoch {epoch} ended before batch {number}") from None
        except OSError as error:
            if stale and "changed" in str(error):
                raise Changed from None
            self.contents = self.described = contents
            if not self._is_damaged(self.order.batch(epoch, number)):
                raise
            result = error, None
        else:
            self.contents = self.described = contents
            self.order.learn(epoch, number, batch[0].tolist())
            result = batch, self.samples.expected(self.contents, batch[0].tolist())
        self._advance(failed=result[1] is None)
        return result

    def _advance(self, failed):
        epoch, number = self.place
        self.place, self.failed = (epoch, number + 1), failed
        if number + 1 == len(self.order):
            assert next(self.iterator, None) is None, f"epoch {epoch} has too many batches"
            self.iterator, self.place, self.failed = None, (epoch + 1, 0), False

    def _is_damaged(self, numbers):
        if None in numbers:
            return any(part.damaged for part in self.contents)
        try:
            self.samples.expected(self.contents, numbers)
        except Damaged:
            return True
        return False
