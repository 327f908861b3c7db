"""Constants as Python prints them. Nothing is evaluated: beyond Python's own literals, only a few names are known."""

import ast
import importlib
import math
from typing import Any

import numpy as np

from einkern.language.operands import element_type

_NAMES: dict[str, Any] = {"inf": math.inf, "nan": math.nan, "np.True_": np.True_, "np.False_": np.False_}


def parse(text: str) -> Any:
    """Raises `ValueError`."""
    try:
        return ast.literal_eval(_Known().visit(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, TypeError, AttributeError, OverflowError, ImportError) as problem:
        raise ValueError(problem) from None


class _Known(ast.NodeTransformer):
    """Puts values in place of `inf`, `dtype('float32')`, `np.int64(1)` and `torch.Size([3])`."""

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Name() | ast.Attribute() if ast.unparse(node) in _NAMES:
                return ast.Constant(_NAMES[ast.unparse(node)])
            case ast.Call(ast.Name("dtype"), [ast.Constant(name) | ast.Name(name)], []):
                dtype: Any = element_type(name).numpy
                return ast.Constant(dtype)
            case ast.Call(ast.Attribute(ast.Name("np"), name), [number], []):
                return ast.Constant(element_type(name).numpy.type(ast.literal_eval(self.visit(number))))
            case ast.Call(ast.Attribute(ast.Name("torch"), "Size"), [sizes], []):
                return ast.Constant(importlib.import_module("torch").Size(ast.literal_eval(sizes)))
        return self.generic_visit(node)
