"""What must hold of an irregular program. Its data may be bad, and then all that run it must raise alike."""

from functools import partial

import numpy as np
import pytest
from fuzz import checks
from fuzz.checks import compare, guarded
from fuzz.fences import fenced

import einkern as ek
from einkern.jit.arguments import admit, layout_of
from einkern.jit.launcher import Writer
from einkern.testing.buffers import POISONS
from einkern.testing.workspace import _GuardedHost


def check_on_cpu(program):
    """Compiled code agrees with the interpreter, touches only its own memory, and can update its arguments."""
    for op, arguments, wanted in _cases(program):
        _expect(program, partial(checks.run_twice, op, *arguments), wanted)
        for at_end in (False, True):
            _expect(program, partial(op, *(fenced(array, at_end) for array in arguments)), wanted)
        if isinstance(wanted, list):
            out = _outputs(program, arguments, wanted, np.empty_like)
            compare(program, op(*arguments, out=out), wanted)
        elif wanted is ek.BoundsError:
            _fail_among_poison(op, arguments)


def check_on_gpu(program):
    from gpu_checks import on_gpu, run

    for inner, arguments, wanted in _cases(program):
        # A program may capture all its arrays, so it gets one more, which takes it to the GPU.
        op = inner if program.lengths else ek.op(lambda _, *arguments, inner=inner: inner(*arguments))
        extra = [] if program.lengths else [np.zeros(1)]
        _expect(program, partial(run, op, *extra, *arguments), wanted)
        if isinstance(wanted, list) and program.updates:
            moved = ek.to_device(arguments, "cuda")
            out = _outputs(program, moved, wanted, lambda want: ek.to_device(np.zeros_like(want), "cuda"))
            op(*on_gpu(extra), *moved, out=out)
            compare(program, ek.to_device(out, "cpu"), wanted)


def check_interpreter(program):
    from fuzz import eager, eager_irregular

    program = checks.for_pytorch(program)
    arrays = program.arrays(*program.lengths[:1])
    try:
        wanted = eager.run(program.function(eager_irregular), arrays)
    except IndexError:
        if not program.spoilt:
            raise
        wanted = ek.BoundsError
    _expect(program, partial(ek.op(program.function()).reference, *arrays), wanted)


def check_repeated(program):
    (check_on_cpu if program.spoilt else checks.check_repeated)(program)


def _cases(program):
    """The op, its arguments, and what the interpreter gives or raises: for each length, if it has a dynamic axis."""
    if not program.lengths:
        op, arguments = program.build()
        yield op, arguments, _outcome(op, arguments, ek.BoundsError if program.spoilt else ())
        return
    function = program.function()
    static, dynamic = ek.op(function), ek.op(function, dynamic={"x0": (0,)})
    for place, length in enumerate(program.lengths):
        arrays = program.arrays(length)
        excused = (ek.ShapeError, ek.BoundsError) if place else ek.BoundsError if program.spoilt else ()
        wanted = _outcome(static, arrays, excused)
        if isinstance(wanted, list) or not place:  # other lengths may be refused for their shapes alone
            yield dynamic, arrays, wanted


def _outcome(op, arguments, excused):
    try:
        return list(op.reference(*arguments))
    except excused as error:
        return type(error)


def _expect(program, call, wanted):
    if isinstance(wanted, list):
        return compare(program, call(), wanted)
    try:
        call()
    except wanted:
        return
    raise AssertionError(f"it did not raise {wanted.__name__}")


def _outputs(program, arguments, wanted, allocate):
    """Each result that is a changed copy of an argument goes to that very argument."""
    passed = [n for n, (_, _, view, _, _) in enumerate(program.inputs) if view != "captured"]
    given = dict(zip(passed, arguments, strict=True))
    return [
        given[program.updates[n]] if program.updates.get(n) in given else allocate(want)
        for n, want in enumerate(wanted)
    ]


def variant_of(op, arguments):
    """The trace that serves a call, with nothing compiled, and the arguments as its launcher takes them."""
    flat, leaves = op._parse(tuple(arguments), {})
    items = tuple(map(admit, leaves))
    return flat.variant(tuple(map(layout_of, items))), items


def _fail_among_poison(op, arguments):
    """A call that raises may leave anything in its results, but nothing round them or round its workspace."""
    (variant, items), device = variant_of(op, arguments), _GuardedHost(POISONS[1])
    outputs = [guarded(np.empty(x.shape, x.dtype.numpy), POISONS[1], filled=False) for x in variant.results]
    arrays = [array for array, _ in outputs]
    with pytest.raises(ek.BoundsError):
        Writer(variant, items, variant.assemble(arrays), device)((*items, *arrays))
    assert not [problem for diversion in device.diversions for problem in diversion.problems()]
    assert {buffer.stray_write(True) for _, buffer in outputs if buffer} <= {None}, "a stray write"
