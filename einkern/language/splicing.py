"""A finished trace as part of another. Its nodes are copied, since the function that made them may be gone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from einkern.autodiff.checkpoints import copied
from einkern.ir import build, traverse
from einkern.ir.nodes import Array, Node, Tensor
from einkern.language import context
from einkern.language.checks import Check
from einkern.language.operands import frozen_array, whole
from einkern.language.promotion import stored
from einkern.language.value import Value


def splice(
    results: Sequence[Tensor],
    checks: Sequence[Check],
    inputs: Sequence[Array],
    arguments: Sequence[Value],
    captured: Sequence[np.ndarray[Any, Any]],
) -> list[Value]:
    """The `inputs` stand for the `arguments`, and then for the `captured` arrays. No extent may be dynamic."""
    given: dict[Node, Node] = {
        array: build.elementwise(value.axes, stored(value, array.dtype))
        for array, value in zip(inputs, arguments, strict=False)
    }
    for array, data in zip(inputs[len(arguments) :], captured, strict=True):
        given[array] = frozen_array(array.dtype, data.shape, data)
    copies = copied(traverse.nodes(*results, *(check.tensor for check in checks)), given)
    context.current().checks += [check.moved_to(copies[check.tensor]) for check in checks]
    return [whole(copies[result]) for result in results]
