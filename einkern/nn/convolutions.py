"""Convolutions of one to three spatial axes, and their transposes."""

from collections.abc import Sequence

import einkern as ek
from einkern import Value
from einkern.nn._arguments import Ints, integer, integers, layer, leading_indices, per_channel
from einkern.nn._checks import one_of, require, require_float, require_of_sizes, require_shape
from einkern.nn._windows import Slide, window


def _convolution(rank: int) -> ek.Op:
    def conv(
        input: Value,
        weight: Value,
        bias: Value | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Value:
        """Correlates `input` [N, C, *sizes] with `weight` [K, C / groups, *widths]. N may be left out."""
        _check_operands(input, weight, rank, groups)
        _require_channels(input, rank, weight.shape[1] * groups)
        slides = _slides(weight, stride, 0 if isinstance(padding, str) else padding, dilation)
        if isinstance(padding, str):
            one_of("padding", padding, ("same", "valid"))
        if padding == "same":
            require(all(slide.stride == 1 for slide in slides), f'padding="same" needs a stride of 1, not {stride}')
            slides = [slide._replace(padding=(slide.span - 1) // 2) for slide in slides]
            counts = list(input.shape[-rank:])
        else:
            counts = list(map(Slide.places, slides, input.shape[-rank:]))
        return _biased(_correlate(input, weight, slides, counts, groups), bias, rank)

    conv.__name__ = conv.__qualname__ = f"conv{rank}d"
    return layer(static=("stride", "padding", "dilation", "groups"))(conv)


def _transposed_convolution(rank: int) -> ek.Op:
    def conv_transpose(
        input: Value,
        weight: Value,
        bias: Value | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Value:
        """The input gradient of the convolution with `weight` [C, K / groups, *widths], for the cotangent `input`."""
        _check_operands(input, weight, rank, groups)
        _require_channels(input, rank, weight.shape[0])
        slides, counts = _slides(weight, stride, padding, dilation), input.shape[-rank:]
        sizes = map(_transposed_size, slides, counts, integers("output_padding", output_padding, rank, 0))
        dtype = (ek.zeros((), input.dtype) * ek.zeros((), weight.dtype)).dtype
        origin = ek.zeros((*input.shape[: -rank - 1], weight.shape[1] * groups, *sizes), dtype)
        _, pullback = ek.vjp(lambda x: _correlate(x, weight, slides, counts, groups), origin)
        return _biased(pullback(input if input.dtype == dtype else input.astype(dtype))[0], bias, rank)

    conv_transpose.__name__ = conv_transpose.__qualname__ = f"conv_transpose{rank}d"
    return layer(static=("stride", "padding", "output_padding", "groups", "dilation"))(conv_transpose)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))


def _correlate(x: Value, weight: Value, slides: Sequence[Slide], counts: Sequence[int], groups: int) -> Value:
    *batch, c = leading_indices(x, len(slides))
    k = ek.index("k")
    places, taps, reads = window(slides, counts)
    channel = k // (weight.shape[0] // groups) * weight.shape[1] + c
    products = x.padded(0)[(*batch, channel, *reads)] * weight[(k, c, *taps)]
    return ek.tensor((*batch, k, *places), ek.sum(products, over=(c, *taps)))


def _biased(output: Value, bias: Value | None, rank: int) -> Value:
    require_shape((output.shape[-rank - 1],), bias=bias)
    return output if bias is None else output + per_channel(bias, rank)


def _slides(weight: Value, stride: Ints, padding: Ints, dilation: Ints) -> list[Slide]:
    rank = weight.ndim - 2
    strides, dilations = integers("stride", stride, rank, 1), integers("dilation", dilation, rank, 1)
    return list(map(Slide, weight.shape[2:], strides, dilations, integers("padding", padding, rank, 0)))


def _transposed_size(slide: Slide, count: int, extra: int) -> int:
    require(
        extra < max(slide.stride, slide.dilation),
        f"`output_padding` must be less than the stride {slide.stride} or the dilation {slide.dilation}, not {extra}",
    )
    size = (count - 1) * slide.stride + slide.span - 2 * slide.padding + extra
    require_of_sizes(
        (count > 0) & (size > 0), f"an axis of size {count} with a padding of {slide.padding} leaves no output"
    )
    return size


def _check_operands(input: Value, weight: Value, rank: int, groups: int) -> None:
    require_float(input=input, weight=weight)
    leading_indices(input, rank)
    require(
        weight.ndim == rank + 2 and 0 not in weight.shape,
        f"`weight` must have {rank + 2} axes, none empty, but has the shape {weight.shape}",
    )
    require(
        weight.shape[0] % integer("groups", groups, 1) == 0,
        f"axis 0 of `weight`, of shape {weight.shape}, does not split into {groups} groups",
    )


def _require_channels(input: Value, rank: int, expected: int) -> None:
    found = input.shape[-rank - 1]
    require(
        found == expected,
        f"`weight` and `groups` call for {expected} channels, but `input`, of shape {input.shape}, has {found}",
    )
