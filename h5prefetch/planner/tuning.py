"""Every number that is a choice of the planner's, with its reason. None changes a value."""

KIB, MIB = 1 << 10, 1 << 20

# Units and passes

UNIT_BYTES = 2 * MIB
"""A larger band is cut into units of this size, so that threads can share it."""
BLOCK_BYTES = 256 * KIB
"""Contiguous data is cut into blocks that stay in a core's cache while rows are taken from them."""
OWN_READ_BYTES = 8 * KIB
"""From this size on, a run of bytes is worth a read of its own."""
SHORT_RUN_BYTES = 64
"""A selection with shorter runs is taken faster from a block than by a list of those runs."""
LISTED_STEP_BYTES = 1 * KIB
"""Listed positions are read one after another, so closer ones would read the same pages again."""
MOST_STRETCHES = 1024
"""Each listed position is worked out for each sample."""
PART_OVERHEAD_BYTES = 1 * MIB
"""The fixed cost of a part in a job, as the bytes that could be read in that time."""
TEMPORARY_BYTES = 256 * KIB
"""The most that a copy holds on its way, where it cannot go straight to its place."""
SHORT_PASS_BYTES = 512 * KIB
"""Below this, the fixed cost of a pass under the GIL begins to show."""
MOST_PASS_CHUNKS = 1 << 14
"""Each chunk takes some hundred bytes of bookkeeping, however small it is."""
KEPT_PASSES = 2
"""For siblings whose passes overlap. Each needs one, but more than three fields seldom differ."""
PART_ENTRY_BYTES = 1 * KIB
"""A part's description, and its lines in a table."""
CHUNK_ENTRY_BYTES = 16
"""A chunk's line in its index, and its share of the cache's addresses."""

# Jobs

LEAST_JOB_BYTES = 1 * MIB
"""Every job costs a turn of the event loop."""
MOST_JOB_BYTES = 12 * MIB
"""A longer job would hold up a slot that comes due meanwhile."""
MOST_COPY_BYTES = 32 * MIB
"""The same, for a job that decodes nothing."""
READING_SPEEDUP = 8
"""How many bytes can be read from the page cache in the time that decoding one takes."""
UNIT_OVERHEAD_BYTES = 8 * KIB
"""The fixed cost of a unit, as the bytes that could be decoded in that time."""
PIECE_OVERHEAD_BYTES = 32
"""The same for each piece. It also keeps a job's lists of tiny rows in memory that is reused."""
SLOW_AFTER = 24
"""For how many jobs in a row reads must stall. A few do whenever the machine is busy."""
QUICK_AFTER = 200
"""For how many they must then be quick, as they are once the page cache has the file."""
DEEP_BUFFERS_SHARE = 8
"""Buffers for more jobs than threads may take up to one part in so many of the budget."""
SLOW_JOB_BYTES = 3 * MIB
"""The window that each read in flight needs, once storage has proved slow."""

# Slots and windows

SLOT_BYTES = 8 * MIB
"""Large enough to spread the cost of a message, and small enough for a window to roll smoothly."""
SHORT_SLOT_BYTES = 16 * MIB
"""For a window that gains nothing from length, where the cost of each slot is what counts."""
COPIED_FACTOR = 2
"""Where nothing is decoded, that cost is a large part of all, and slots are larger again."""
SLOT_SAMPLES = 1 << 16
"""A slot's plan is made in one go, while the trainer or the event loop stands still."""
SLOT_BATCHES = 256
"""More would save nothing that can be measured, and a kept batch keeps its whole slot."""
ANNOUNCED_AHEAD = 2
"""How many slots past the wanted one are announced. Those cannot be taken back."""
SPARE_ITEM_BYTES = 16 * MIB
"""Plans that may wait beyond a window's share, so that a tiny budget refuses no sound client."""
FREED_AT_ONCE = 128 * MIB
"""Giving pages back takes time, during which no client is served."""
DEVICE_SEGMENT_BYTES = 64 * MIB
"""Small slots on a GPU share segments of up to this size. A kept batch keeps its own segment."""
VALUE_MARGIN = 1.25
"""Room for variable-length values, over their estimated or their last size. Pages that stay
untouched cost nothing but a share of the window."""
MOST_MARGIN_SHARE = 0.25
"""Of the window, for one slot. One enormous value must not leave room for nothing else."""

# Pacing

DECODING_MARGIN = 0.8
"""The share of the measured decoding speed that is counted on."""
NEGLIGIBLE_STEP = 0.25
"""A trainer this much faster than the decoders gains less from overlap than overlap costs, which
is about a quarter more decodes."""

# The disk

DISK_ROW_BYTES = 2 * KIB
"""Rows of this size are read back one by one. Smaller ones would cost more in reads than blocks."""
DISK_BLOCK_BYTES = 1 * MIB
"""The most in a block of smaller rows. Changing either size changes what a cache file holds."""
DISK_BUFFER_BYTES = 12 * MIB
"""A band is put in order through a buffer. Its writes grow with the square of that buffer's size,
and with this much they are long enough for any disk."""
WAITING_SHARE = 0.25
"""A client that waits for so many of its slots gains even from saving a single decode an epoch."""
WRITE_MEMORY = 0.98
"""A disk's speed is judged over some fifty jobs, since the page cache takes writes in bursts."""
WRITE_GRACE_SECONDS = 0.5
"""Over those jobs, so that a single stall does not count as a slow disk."""
