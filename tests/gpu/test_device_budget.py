import pytest
from hypothesis import given
from hypothesis import strategies as st

from h5prefetch.errors import BudgetError
from h5prefetch.planner import tuning
from h5prefetch.planner.device import DeviceBudget

GRANULE = 2 << 20
TABLES = {name: size << 20 for name, size in zip("abcde", (1, 7, 30, 90, 400), strict=True)}
opening = st.tuples(st.integers(1, 100 << 20), st.integers(1, 9), st.sets(st.sampled_from("abcde")))


@given(limit=st.integers(0, 600 << 20), steps=st.lists(opening | st.integers(0, 9), max_size=30))
def test_the_limit_holds_and_nothing_in_use_is_evicted(limit, steps):
    budget, loaders, tables = DeviceBudget(limit, GRANULE), [], set()
    for step in steps:
        if isinstance(step, int):
            segments, keys = loaders.pop(step % len(loaders)) if loaders else ([], [])
            budget.give_segment(sum(segments))
            for key in keys:
                budget.tables.leave(key)
        else:
            slot, depth, wanted = step
            sizes = {key: TABLES[key] for key in sorted(wanted)}
            if budget.rounded(slot) > budget.room:
                with pytest.raises(BudgetError, match="batch_size"):
                    budget.admit(slot, depth, sizes)
                continue
            segments, keys = budget.admit(slot, depth, sizes)
            assert segments
            assert all(
                slot <= size <= max(tuning.DEVICE_SEGMENT_BYTES, slot + GRANULE)
                for size in segments
            )
            loaders.append((segments, keys))
            tables |= set(keys)
        tables -= set(budget.evict())
        assert {key for _, keys in loaders for key in keys} <= tables
        assert budget.cache_bytes == sum(budget.rounded(TABLES[key]) for key in tables)
        assert budget.ring_bytes == sum(sum(segments) for segments, _ in loaders)
        assert budget.used <= limit
