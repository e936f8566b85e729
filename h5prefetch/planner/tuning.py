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
TEMPORARY_BYTES = 256 * KIB
"""The most that a copy holds on its way, where it cannot go straight to its place."""
SHORT_PASS_BYTES = 512 * KIB
"""Below this, the fixed cost of a pass under the GIL begins to show."""
MOST_GROWTH = 4
"""A pass is shortened if converting it takes over so many times its size, as padded text can."""
MOST_PASS_CHUNKS = 1 << 14
"""Each chunk takes some hundred bytes of bookkeeping, however small it is."""

# What bookkeeping is charged

PART_ENTRY_BYTES = 1 * KIB
"""A part's description, and its lines in a table."""
CHUNK_ENTRY_BYTES = 16
"""A chunk's line in its index, and its share of the cache's addresses."""
CACHE_ENTRY_BYTES = SLOT_ENTRY_BYTES = 1 * KIB
DEMAND_BYTES = 512
"""These three are about what their Python objects take."""
BAND_ENTRY_BYTES = 28
"""A band's line in a slot's plan, and its deadline."""
PACKING_BYTES = 40
"""For each row, while a job packs its plan."""
OWNER_BYTES = 8
"""The part of an item of variable-length values."""

# Shares of the budget, each as one part in so many

BUFFERS_SHARE = 4
"""The most for giving each thread a decoding buffer."""
PASSES_SHARE = 48
"""For passes that are longer than they must be, since what buffers take, the window loses."""
SHORT_PASS_SHARE = 256
"""The most for one pass, in a budget that is too small for `SHORT_PASS_BYTES`."""
DISK_BUFFERS_SHARE = 3
"""The most for saving bands. It is large, since it spares the window its length."""
DEEP_BUFFERS_SHARE = 8
"""The most for buffers of more jobs than threads, which keep slow storage busy."""
SLOT_POOL_SHARE = 12
"""The most for one slot, whose room stays reserved, so that other loaders can still start."""
RESIDENT_MARGIN, RESIDENT_PADDING_BYTES = 32, 512 * KIB
"""Added to a field's size before it counts as fitting, since entries are whole pages."""
EVICTED_SHARE = 128
"""The least of the cache that goes at once, since choosing looks at every entry."""
ADVICE_MARGIN = 16
"""Added to a budget that an error asks for, since buffers grow a little with the budget."""

# Jobs

LEAST_JOB_BYTES = 1 * MIB
"""Every job costs a turn of the event loop."""
MOST_JOB_BYTES = 12 * MIB
"""A longer job would hold up a slot that comes due meanwhile."""
MANY_THREADS = 8
"""With so many, one is soon free for such a slot, and jobs may be twice as long."""
WAITING_JOBS, WAITING_JOBS_SHARE = 3, 8
"""A window is cut into a job for each thread, so many more, and one more for each so many."""
THREAD_WINDOW_BYTES = 24 * MIB
"""The window that a thread needs, so that jobs do not shrink as threads grow."""
MOST_COPY_BYTES = 32 * MIB
"""The same, for a job that decodes nothing."""
THREAD_COPY_BYTES = 512 * KIB
"""The least for such a job, for each of the daemon's threads."""
READING_SPEEDUP = 8
"""How many bytes can be read from the page cache in the time that decoding one takes."""
UNIT_OVERHEAD_BYTES = 8 * KIB
"""The fixed cost of a unit, as the bytes that could be decoded in that time."""
CHUNK_OVERHEAD_BYTES = 256
"""The same for each chunk. It is also about what a job's records of one take."""
PIECE_OVERHEAD_BYTES = 32
"""The same for each piece. It also keeps a job's lists of tiny rows in memory that is reused."""
ROUNDS, FIRST_ROUNDS = 32, 512
"""A round takes at least one in so many of the waiting units, since it looks at them all."""
ROUND_UNITS = 1024
"""The most for each thread in a round, however small they are."""
PACKED_APART_ROWS = 8192
"""Sorting so many rows of a slot takes the event loop longer than handing out a job for it."""
SLOW_AFTER = 24
"""For how many jobs in a row reads must stall. A few do whenever the machine is busy."""
QUICK_AFTER = 200
"""For how many they must then be quick, as they are once the page cache has the file."""
SLOW_JOB_BYTES = 3 * MIB
"""The window that each read in flight needs, once storage has proved slow."""

# Slots and windows

SLOT_BYTES = 8 * MIB
"""Large enough to spread the cost of a message, and small enough for a window to roll smoothly."""
SHORT_SLOT_BYTES = 16 * MIB
"""For a window that gains nothing from length, where the cost of each slot is what counts."""
MOST_SLOT_FACTOR = 4
"""Both grow with the threads, by one for each `MANY_THREADS`, up to so many times."""
COPIED_FACTOR = 2
"""Where nothing is decoded, that cost is a large part of all, and slots are larger again."""
SLOT_SAMPLES = 1 << 16
"""A slot's plan is made in one go, while the trainer or the event loop stands still."""
SLOT_BATCHES = 256
"""More would save nothing that can be measured, and a kept batch keeps its whole slot."""
FEWEST_SLOTS = 4
"""With fewer in its share, a window cannot fill one slot while the client holds the others."""
LONG_WINDOW_SLOTS, TINY_ROW_SLOTS = 32, 128
"""The fewest in a window that gains from length, where those that are lent gain nothing. There
are more where each still has `SLOT_SAMPLES`."""
SPARE_WASTE = 8
"""A released slot is used again if no more than one part in so many of it is wasted."""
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

LOOKS = 48
"""How often a long window is looked at while it rolls by its own length."""
LEAD_LENGTHS, LEAD_SHARE = (4, 11), 32
"""Units are due a slot early for each of these lengths that a window passes, and one more for each
so many slots. That keeps threads fed, and takes little from the window's length."""
STEP_WEIGHT, WAIT_WEIGHT, UNIT_WEIGHT = 0.3, 0.2, 0.03
"""Of the latest measure in the running means of a trainer's step, its waiting and a unit's time.
There are many more jobs than steps."""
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
SPILL_SHARE = 0.85
"""Of the room for a window. A field that only just fails to be resident must not get a long one."""
WAITING_SHARE = 0.25
"""A client that waits for so many of its slots gains even from saving a single decode an epoch."""
WRITE_MEMORY = 0.98
"""A disk's speed is judged over some fifty jobs, since the page cache takes writes in bursts."""
WRITE_GRACE_SECONDS = 0.5
"""Over those jobs, so that a single stall does not count as a slow disk."""
