"""What the body of an op touches: values, indices and functions, which trace to the tensor IR."""

import typing as _typing

from einkern.language import bits as bits  # for `Value.view`
from einkern.language.binding import index as index, indices as indices, tensor as tensor
from einkern.language.creation import (
    arange as arange,
    asarray as asarray,
    full as full,
    full_like as full_like,
    ones as ones,
    ones_like as ones_like,
    random as random,
    zeros as zeros,
    zeros_like as zeros_like,
)
from einkern.language.cumulative import cumprod as cumprod, cumsum as cumsum
from einkern.language.elementwise import (
    abs as abs,
    acos as acos,
    asin as asin,
    atan as atan,
    atan2 as atan2,
    ceil as ceil,
    clip as clip,
    cos as cos,
    erf as erf,
    erfc as erfc,
    exp as exp,
    exp2 as exp2,
    expm1 as expm1,
    floor as floor,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    logaddexp as logaddexp,
    maximum as maximum,
    minimum as minimum,
    round as round,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    sign as sign,
    sin as sin,
    sqrt as sqrt,
    square as square,
    tan as tan,
    tanh as tanh,
    where as where,
)
from einkern.language.gradients import stop_gradient as stop_gradient
from einkern.language.grids import eye as eye, linspace as linspace, tril as tril, triu as triu
from einkern.language.loops import scan as scan, while_loop as while_loop
from einkern.language.ordering import (
    argsort as argsort,
    nonzero as nonzero,
    searchsorted as searchsorted,
    sort as sort,
    take_along_axis as take_along_axis,
    top_k as top_k,
)
from einkern.language.products import einsum as einsum, matmul as matmul
from einkern.language.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    logsumexp as logsumexp,
    max as max,
    mean as mean,
    min as min,
    norm as norm,
    prod as prod,
    std as std,
    sum as sum,
    var as var,
)
from einkern.language.shaping import (
    broadcast_to as broadcast_to,
    concatenate as concatenate,
    expand_dims as expand_dims,
    flip as flip,
    moveaxis as moveaxis,
    reshape as reshape,
    roll as roll,
    split as split,
    squeeze as squeeze,
    stack as stack,
    swapaxes as swapaxes,
    transpose as transpose,
)
from einkern.language.updates import scatter_add as scatter_add
from einkern.language.value import Index as Index, Value as Value

if not _typing.TYPE_CHECKING:  # type checkers go by `as`
    __all__ = [name for name, value in globals().items() if callable(value) and name[0] != "_"]
