"""Shuffles, samplers, shards and a loader's place in them. Saved states depend on all of it."""
