"""The constants of the cost model. They rank schedules, so a bad value makes code slow and never wrong.

They were fitted with `benchmarks/sweep.py`, on AMD's cores. Caches, registers and ports come from the `Target`, and
what each operator costs from `ir/operators.py`.
"""

# Cycles within a register tile.
INSTRUCTION, STORE, LATENCY, GUARD = 0.5, 1.0, 4.0, 2.0
VECTOR_LOAD, STRADDLING = 1.0, 0.5  # it may come from L2; and more, if it lies in two cache lines
TRANSPOSE = 5.0  # for a vector
GATHER, SCATTER = 4.0, 6.0  # for a lane
WINDOW_TAP = 0.15  # for each tap of a sliding window that a tile takes at once, since each waits for the one before
CONFLICT, CONFLICTING_ROWS = 2.0, 64  # for a read that goes down more than so many rows in the same cache sets

# Cycles round the tiles.
NEST = 100.0  # to set up the loops of a nest
TASK = 60.0  # to enter one nest in one task
RAGGED_TASK = 4000.0  # for the first rows of a task with ranges, which nothing has prefetched
LAUNCH = 8000.0  # to start and join the threads
COPY, TRANSPOSING_COPY = 0.5, 1.5  # to pack one element
BYTE = (0.0, 1 / 64, 1 / 48, 1 / 12, 1 / 6, 2.0)  # to move one, as the data outgrows L1, L2 and L3
STREAM_START = 256  # bytes that could have been read in the time that it takes to begin a new run of memory

# Threads. A schedule must not depend on their number, so it is made for a few, and takes more tasks if they are cheap.
THREADS, IMBALANCE = 4, 0.5
SHORT_CALLS, SHORTER = 0.15, 32  # the weight of a call whose dynamic extents are so many times below the typical ones
FUSION_BIAS = 1.01  # a tie goes to fusing, which needs less memory
CHAIN_BIAS = 1.25  # for a step of Winograd's, which lets the steps before it join too
SCAN_BIAS = 1.75  # against threads that meet at each step of a scan, and so pass data from cache to cache

# Instructions, against which a value is stored or computed again.
STORING = 14  # to write a value and read it back
EXTRA_STREAM = 5  # to read one more full-size tensor
GATHERING, INDEX_DIVISION = 10, 8
LONGEST_EPILOGUE = 16  # a tile repeats its epilogue for each accumulator
LARGE_TEMPORARY = 1 << 20  # elements that are worth freeing early

# When a copy pays.
PANEL_REUSE, ROW_REUSE = 24, 96  # reads of each element, for a vector operand and for a broadcast one
NARROW_WEIGHTS = 1 << 16  # elements, from which frozen ones are widened on each call
STEP_WIDTH = 8  # elements that a step of a scan must read, for its input to be transposed first
LANES_ELSEWHERE = 16  # the length of an axis that can take the lanes from one along which a window slides

# When Winograd's transforms pay, in multiply-adds.
TRANSFORM = 10  # for each element that they give, or for one that has only to be read, but from memory
TRANSFORM_START = 100_000
WINOGRAD_SHARE = 0.85  # of the plain sum, from which that is kept

# When the terms in a contraction's padding are skipped.
SKIPPED_SHARE, SKIPPED_STEPS = 0.02, 32  # of all terms; and the steps that one test of the indices serves

# When dot products pay.
SPELLED_WORDS = 16  # in a sum that is a term of another
ROUNDING_REUSE = 8  # reads of each element of an operand that has to be rounded and paired first

# When a reduction is split.
TASK_POINTS = 1 << 15  # that are worth a task of their own
ENOUGH_OUTPUTS = 32  # to keep the threads busy without splitting
LONG_CONTRACTION, CONTRACTION_CHUNK = 5000, 1024  # terms
FEWEST_CHUNK_ROWS = 32  # so that partial results are a small part of the traffic
LONG_RUN = 512  # contiguous points, beside which one more partial result or loop costs nothing

# How a scatter runs.
WIDE_ROW = 32  # elements, beside which sorting their subscript costs little
SPARSE = 4  # places for each term, beyond which only the places that are hit may be visited
MOST_BINS, BIN_ELEMENTS = 64, 1 << 20  # private copies of a result, and their elements in all

# When a reduction is swept, a block of rows at a time.
SWEPT_ELEMENTS = 1 << 20  # below which it may as well be stored
SWEPT_GROWTH, MASKED_GROWTH = 1.5, 0.5  # its size over that of all that goes in and comes out; and if a mask saves work
SPLIT_GROWTH = 4  # times that growth, from which it is worth cutting up a program so that it can be swept
FUSED_COLUMNS = 1024  # in a row that ordinary fusion serves better, if nothing is summed over the rows
FUSED_LAYERS = 8  # of that kind and of unknown length, from which sweeping them would double the time to compile
FEWEST_SWEPT_ROWS, SWEPT_ROWS, MOST_SWEPT_ROWS = 16, 64, 256
SWEPT_COLUMNS = 128  # that a contraction takes at a time
SWEPT_BLOCK = 1 << 18  # elements that a block may have, however small its operands are
GROUPED_ROWS = 4  # that choose one operand, on average, for it to be worth finding them
SWEPT_WASTE = 16  # points in the hulls for each point in a range, beyond which the rows are better taken singly
SWEPT_POINTS = 1 << 16  # in a step, which has to launch several kernels

# How a sort runs.
COUNTED_SORT = 48  # keys in a row that is sorted by comparing every pair
SELECTED_KEYS = 8  # that may be found one after another, each by two passes over the row
FILTERED_SORT = 8  # keys for each one that is wanted, from which most are thrown out first
SORTING, SORT_START = 20.0, 2000.0  # cycles for a key, and for a row

# Prefetching and non-temporal stores.
PREFETCH_BYTES = 12 << 10  # how far ahead
GATHERED_BYTES, GATHERED_ROWS = 6 << 10, 24  # how far ahead, for rows at places that data decides
MISS_STEPS = 32  # steps of a tile that outlast a cache miss
HUNGRY_BYTES = 0.25  # read for each cycle of a contraction; with fewer, prefetching costs as much as it saves
LONG_STORE_BYTES = 4 << 10  # beside which the ragged end of a row costs nothing
