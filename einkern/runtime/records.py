"""The structures that the .ll files read and write."""

import ctypes
from ctypes import c_bool, c_byte, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object

LINE_BYTES = 128  # what different threads write lies this far apart: processors fetch cache lines in pairs

MOST_THREADS = 4096
MOST_PARAMETER_BYTES = 4096  # of a CUDA kernel

_Sizes = ctypes.POINTER(c_int64)


def _padding(cells_used: int) -> type[ctypes.Array[c_byte]]:
    return c_byte * (LINE_BYTES - 8 * cells_used)


class Object(ctypes.Structure):
    """CPython's `PyObject`."""

    _fields_ = (("references", c_int64), ("type", c_void_p))


class Array(ctypes.Structure):
    """NumPy's `PyArrayObject`, whose layout is part of its ABI."""

    _fields_ = (
        ("head", Object),
        ("data", c_void_p),
        ("rank", c_int32),
        ("shape", _Sizes),
        ("strides", _Sizes),
        ("base", c_void_p),
        ("dtype", c_void_p),
        ("flags", c_int32),
    )


class Dtype(ctypes.Structure):
    """NumPy's `PyArray_Descr`. `code` spans its kind, character, byte order and type number."""

    _fields_ = (("head", Object), ("scalar_type", c_void_p), ("code", c_int64))


class Tensor(ctypes.Structure):
    """DLPack's `DLTensor`. Strides count elements."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", _Sizes),
        ("strides", _Sizes),
        ("byte_offset", c_uint64),
    )


class Guest(ctypes.Structure):
    """Two types of arrays besides NumPy's. The answers to the questions are part of an array's description."""

    _fields_ = (
        ("view", c_void_p),  # DLPack's `dltensor_from_py_object_no_sync`
        ("first_question", py_object),
        ("second_question", py_object),
        ("type", py_object),
        ("subtype", py_object),
    )


class OpenMP(ctypes.Structure):
    """`omp_get_thread_num`, `omp_get_max_threads` and `GOMP_parallel`."""

    _fields_ = (("thread_number", c_void_p), ("team_size", c_void_p), ("parallel", c_void_p))


class Gate(ctypes.Structure):
    _fields_ = (("counter", c_int64), ("has_sleepers", c_int64), ("mutex", c_byte * 64), ("condition", c_byte * 48))


class Job(ctypes.Structure):
    _fields_ = (("kernel", c_void_p), ("frame", c_void_p), ("team", c_void_p), ("first_task", c_int64))


class Pool(ctypes.Structure):
    _fields_ = (
        ("launches", Gate),  # workers wait here
        ("pending", Gate),  # unfinished tasks: the caller waits here
        ("resizes", Gate),  # workers that the team has no room for wait here
        ("job", Job),
        ("threads", c_int64),  # the caller included
        ("retired", c_int64),
        ("after_job", _padding(6)),
        ("busy", c_int64),  # a caller is sharing out tasks
        ("started", c_int64),
        ("arrived", c_int64),
        ("finished_at", c_int64),  # the last launch on OpenMP's threads, in nanoseconds
        ("shunned_until", c_int64),
        ("after_counts", _padding(5)),
        ("ranges", c_byte * 0),  # a line for each thread
    )


class Team(ctypes.Structure):
    """The threads of one call. Generated code knows the first four fields."""

    _fields_ = (
        ("launch", c_void_p),
        ("scratch", c_void_p),
        ("may_go_on", c_void_p),
        ("threads", c_int64),
        ("scratch_bytes", c_int64),
        ("pool", c_void_p),
        ("next_poll", c_int64),  # when to look for a signal: 0 before the first look, and -1 if one raised
        ("borrows_threads", c_bool),
    )


class Arena(ctypes.Structure):
    """Heads the memory that one call uses, which begins 64 bytes on."""

    _fields_ = (("below", c_void_p), ("capacity", c_int64), ("owner", c_void_p))


class Result(ctypes.Structure):
    """An array to allocate. Strides count bytes."""

    _fields_ = (("dtype", py_object), ("rank", c_int32), ("shape", _Sizes), ("strides", _Sizes))


class Launcher(ctypes.Structure):
    """Everything about a call but the addresses of its arguments."""

    _fields_ = (
        ("function", c_void_p),
        ("frame", _Sizes),  # with the cells that are the same on every call filled in
        ("frame_bytes", c_int64),
        ("scratch_bytes", c_int64),
        ("workspace_bytes", c_int64),
        ("workspace_slot", c_int64),
        ("output_slot", c_int64),
        ("given_outputs", c_int64),  # how many items, at the end, are outputs; new results take the slots after them
        ("results", ctypes.POINTER(Result)),
        ("result_count", c_int64),
        ("unwraps", c_bool),  # returns its one result, not a tuple
        ("parallel", c_bool),
        ("keeps_gil", c_bool),
        ("borrows_threads", c_bool),  # from OpenMP
    )


class Call(ctypes.Structure):
    """Of an exported function, at its extents and for the best target that the CPU runs."""

    _fields_ = (
        ("run", c_void_p),
        ("prepare", c_void_p),
        ("is_prepared", c_void_p),  # a flag
        ("workspace_bytes", c_int64),
        ("scratch_bytes", c_int64),
        ("workspace_slot", c_int64),
        ("parallel", c_bool),
    )


class Parameter(ctypes.Structure):
    """Of a CUDA kernel: a cell of the frame plus an offset, packed `place` bytes into the others."""

    _fields_ = (("cell", c_int64), ("offset", c_int64), ("place", c_int64))


class Command(ctypes.Structure):
    """A launch, which is skipped if `cell` and `twin` are two cells that hold one address.

    With no function, it counts a round of a loop in `cell`, and goes back to `start` until there have been `times`.
    With a negative `start`, it pauses once in every `times` rounds.
    """

    _fields_ = (
        ("function", c_void_p),
        ("blocks", c_int32),
        ("threads", c_int32),
        ("parameters", ctypes.POINTER(Parameter)),
        ("parameter_count", c_int64),
        ("packed_bytes", c_int64),
        ("cell", c_int64),
        ("twin", c_int64),
        ("times", c_int64),
        ("start", c_int64),
    )


class Queue(ctypes.Structure):
    """The commands of one call on a GPU, with its context and the driver's functions."""

    _fields_ = (
        ("commands", ctypes.POINTER(Command)),
        ("command_count", c_int64),
        ("context", c_void_p),
        ("get_context", c_void_p),
        ("push_context", c_void_p),
        ("pop_context", c_void_p),
        ("launch_kernel", c_void_p),
    )


_ON_THE_HOST = (Object, Array, Dtype, Tensor, Guest, OpenMP, Gate, Job, Pool, Team, Arena, Result, Launcher)
BY_NAME = {record.__name__.lower(): record for record in (*_ON_THE_HOST, Call, Parameter, Command, Queue)}
