"""The machines that random programs are compiled for. Each is a function that takes a `pytest.MonkeyPatch`."""

from dataclasses import replace

from verifier import verify

from einkern.autodiff import chunks, loops
from einkern.compiler import costs, pipeline
from einkern.runtime import targets

# With these, a program that the interpreter can afford is blocked, merged, packed and split as a large one is.
TINY_COSTS = {
    "LAUNCH": 10,
    "TASK": 1,
    "RAGGED_TASK": 1,
    "STREAM_START": 8,
    "NEST": 1,
    "PANEL_REUSE": 2,
    "ROW_REUSE": 2,
    "LONG_STORE_BYTES": 16,
    "STEP_WIDTH": 2,
    "LONG_RUN": 4,
    "TASK_POINTS": 128,
    "LONG_CONTRACTION": 40,
    "CONTRACTION_CHUNK": 8,
    "FEWEST_CHUNK_ROWS": 2,
    "WIDE_ROW": 4,
    "SPARSE": 2,
    "MOST_BINS": 5,
    "BIN_ELEMENTS": 256,
    "SWEPT_ROWS": 8,
    "MOST_SWEPT_ROWS": 8,
    "FEWEST_SWEPT_ROWS": 4,
    "GROUPED_ROWS": 2,
    "SWEPT_WASTE": 4,
    "SWEPT_POINTS": 64,
    "SWEPT_ELEMENTS": 64,
    "SWEPT_GROWTH": 0.25,
    "MASKED_GROWTH": 0.1,
    "SWEPT_COLUMNS": 6,
    "COUNTED_SORT": 4,
    "FILTERED_SORT": 1,
    "SELECTED_KEYS": 2,
    "GATHERED_BYTES": 64,
    "GATHERED_ROWS": 2,
    "SKIPPED_STEPS": 1,
}


def verify_passes(patch):
    run_pass = pipeline.run_pass

    def run_and_verify(rewrite, program):
        rewritten = run_pass(rewrite, program)
        if rewritten.results != program.results or rewrite is pipeline.FIRST_PASSES[0]:
            verify(rewritten.results)
        return rewritten

    patch.setattr(pipeline, "run_pass", run_and_verify)


def _named(name):
    return lambda patch: patch.setenv("EINKERN_TARGET", name)


def _host_with(patch, **changes):
    """A target is part of the cache key, so this one's code is never mistaken for the host's."""
    target = replace(targets.host_target(), **changes)
    patch.delenv("EINKERN_TARGET", raising=False)
    patch.setattr(targets, "_real_cpu", lambda: target)


def _sixteen_lanes(patch):
    """The schedule for AVX-512, in whatever instructions the host has: LLVM cuts up the vectors."""
    _host_with(patch, vector_bytes=64, registers=32)


def _tiny(patch):
    _host_with(patch, l1_bytes=256, l2_bytes=2048, l3_bytes=4096)
    for name, value in TINY_COSTS.items():
        patch.setattr(costs, name, value)
    patch.setattr(chunks, "SMALL", 8)
    patch.setattr(chunks, "SHORTEST", 3)
    patch.setattr(loops, "LONG_SUM", 2)


def small_gpu(patch):
    """A program that the stand-in can afford is then sorted, cut into blocks and tiled as a large one is."""
    from einkern.compiler.gpu import chains, cooperative, grouping, loops, range_sweeps, scatters, sorts, sweeps

    for name, value in TINY_COSTS.items():
        patch.setattr(costs, name, value)
    for module, values in {
        chains: {"SIDE": 16, "_TEAM": 16, "SHORTEST_SIDE": 4, "_DEEPEST": 6},
        cooperative: {"BUSY_THREADS": 8},
        grouping: {"_FEWEST_ROWS": 2, "_MOST_ROWS": 4},
        loops: {"_BLOCK_POINTS": 2, "_LAUNCH_POINTS": 16},
        range_sweeps: {"SIDE": 16, "_SHORTEST": 2},
        scatters: {"_SERIAL_TERMS": 2, "_CONTENDED": 2, "_FEWEST_BINS": 3},
        sorts: {"_COUNTED": 4, "_CHUNK": 4, "_DIGIT_BITS": 6, "_GROUP": 4, "_FILTERED": 4},
        sweeps: {"SIDE": 16, "PROCESSORS": 4, "_FEWEST_TILES": 1, "_HUGE": 64, "_BLOCK": 256},
    }.items():
        for name, value in values.items():
            patch.setattr(module, name, value)


_LOWER = [name for name in ("x86-64-v2", "x86-64-v3") if not targets.missing_features(targets.target_named(name))]
CPUS = {"host": _named("cpu"), **{name: _named(name) for name in _LOWER}, "16-lanes": _sixteen_lanes, "tiny": _tiny}
