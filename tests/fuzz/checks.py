"""What must hold of a random program."""

import dataclasses
import operator
import re

import numpy as np

import einkern as ek
from einkern.testing.buffers import DENSE, POISONS, Guarded
from einkern.testing.workspace import call_guarded


def check_on_cpu(program):
    """Compiled code agrees with the interpreter."""
    if program.lengths:
        return _check_lengths(program, run_twice)
    op, arguments = program.build()
    wanted = op.reference(*arguments)
    compare(program, run_twice(op, *arguments), wanted)

    # Once more, into any arguments that can hold a result.
    spare = [array for array in arguments if np.ndim(array)]
    out = []
    for want in wanted:
        fitting = [n for n, array in enumerate(spare) if (array.shape, array.dtype) == (want.shape, want.dtype)]
        out.append(spare.pop(fitting[0]) if fitting else np.empty_like(want))
    if len(spare) < sum(np.ndim(array) > 0 for array in arguments):
        compare(program, op(*arguments, out=out), wanted)


def run_twice(op, *arguments):
    """An ordinary call. One with poison in and round all of its memory must then give the same bits."""
    results = op(*arguments)
    poison = POISONS[sum(result.size for result in results) % 2]
    inputs = [guarded(array, poison, filled=True) for array in arguments]
    outputs = [guarded(array, poison, filled=False) for array in results]
    assert call_guarded(op, poison, [array for array, _ in inputs], {}, [array for array, _ in outputs]) is None
    for buffers, may_change in ((inputs, False), (outputs, True)):
        assert {buffer.stray_write(may_change) for _, buffer in buffers if buffer} <= {None}, "a stray write"
    for first, (second, _) in zip(results, outputs, strict=True):
        np.testing.assert_array_equal(second, first, err_msg="among poison")
    return results


def guarded(array, poison, filled):
    """With the strides of `array`, so that the same code serves. A view with gaps stays where it is."""
    if not isinstance(array, np.ndarray):
        return array, None
    order = np.argsort([-stride for stride in array.strides], stable=True)
    if not array.size or not array.transpose(order).flags.c_contiguous:
        return array, None
    buffer = Guarded(array.transpose(order), DENSE, poison, filled)
    return buffer.array.transpose(np.argsort(order)), buffer


def check_interpreter(program):
    """The interpreter agrees with an implementation of the notation that shares no code with einkern."""
    from fuzz import eager

    program = for_pytorch(program)
    arrays = program.arrays(*program.lengths[:1])
    compare(program, ek.op(program.function()).reference(*arrays), eager.run(program.function(eager), arrays))


def for_pytorch(program):
    """With no NaN where PyTorch has other rules for it."""
    differs = re.search(r"vjp|sign|astype\('u?int", program.source)
    return dataclasses.replace(program, has_nan=False) if differs else program


def check_on_gpu(program):
    from gpu_checks import run

    if program.lengths:
        return _check_lengths(program, run)
    op, arguments = program.build()
    # A program may capture all its arrays, so it gets one more, which takes it to the GPU.
    found = run(ek.op(lambda _, *arguments: op(*arguments)), np.zeros(1), *arguments)
    compare(program, found, op.reference(*arguments))


def check_repeated(program, call=operator.call):
    """Three times in one op: twice on the same arrays, which merges, and once on others, which shares kernels."""
    function, first = program.function(), program.arrays(*program.lengths[:1])
    second = program.arrays(*program.lengths[:1], seed=1)
    if len(program.source) % 2:  # the same shapes in other layouts must not share
        second = [np.array(array, order="F") if np.ndim(array) else array for array in second]
    dynamic = {"a": {0: (0,)}, "b": {0: (0,)}} if program.lengths else None
    op = ek.op(lambda _, a, b: [*function(*a), *function(*b), *function(*a)], dynamic=dynamic)
    try:
        wanted = [result for arrays in (first, second, first) for result in ek.op(function).reference(*arrays)]
    except (ek.BoundsError, ek.DivisionError):  # only the first arrays were chosen to pass the checks
        return check_on_cpu(program)
    compare(program, call(op, np.zeros(1), first, second), wanted)


def _check_lengths(program, call):
    """At each length, the op with a dynamic axis does what the interpreter does with a static one."""
    function = program.function()
    static, dynamic = ek.op(function), ek.op(function, dynamic={"x0": (0,)})
    for length in program.lengths:
        arrays = program.arrays(length)
        try:
            wanted = static.reference(*arrays)
        except (ek.ShapeError, ek.BoundsError):
            if length == program.lengths[0]:
                raise
        else:
            compare(program, call(dynamic, *arrays), wanted)


def compare(program, results, wanted):
    for place, (got, want) in enumerate(zip(results, wanted, strict=True)):
        scale = max(float(np.abs(want[np.isfinite(want)], dtype=np.float64).max(initial=0)), 1)
        np.testing.assert_allclose(got, want, 0, program.tolerance * scale, err_msg=f"result {place}", strict=True)
