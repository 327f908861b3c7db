"""The exceptions that einkern raises."""


class EinkernError(Exception):
    """The base of every error that einkern raises."""


class ShapeError(EinkernError, ValueError):
    """Extents, ranks or structures that do not fit together."""


class BoundsError(EinkernError, IndexError):
    """A subscript outside its axis."""


class TraceError(EinkernError, TypeError):
    """Something that an op's body cannot do with a symbolic value, or an argument it cannot take."""


class NotBuiltError(EinkernError):
    """A kernel that was not built ahead of time, while compiling is switched off."""


class DeviceError(EinkernError):
    """A target or device that cannot be used."""


class DivisionError(EinkernError, ZeroDivisionError):
    """An integer division by zero."""


class InternalError(EinkernError):
    """A bug in einkern. Its `__cause__` is the exception that nothing had foreseen."""
