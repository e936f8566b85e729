"""The one source of chance in a program, so that a seed repeats it."""

import random

import numpy as np


class Chance(random.Random):
    def one_in(self, count):
        return self.randrange(count) == 0

    def numpy(self):
        return np.random.default_rng(self.getrandbits(64))

    def indices(self, below, count):
        return [self.randrange(below) for _ in range(count)]
