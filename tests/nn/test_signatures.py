"""The ops are called as PyTorch's are, and compile only when they must."""

import ast
import inspect

import numpy as np
import pytest
import torch.nn.functional as F
from processes import run

import einkern as ek

OUR_OWN = {"batch_norm_train", "upscale", "sgd_step", "adamw_step"}


def parameters(function):
    return [(name, parameter.default) for name, parameter in inspect.signature(function).parameters.items()]


def parameters_in_pytorch(name):
    function = getattr(F, f"_{name}" if name.startswith("max_pool") else name)
    if inspect.isfunction(function):
        return parameters(function)
    text = function.__doc__  # a builtin states its signature only here
    call = ast.parse(text[text.index(name) : text.index(")") + 1], mode="eval").body
    required = [(item.id, inspect.Parameter.empty) for item in call.args]
    return required + [(item.arg, ast.literal_eval(item.value)) for item in call.keywords]


@pytest.mark.parametrize("name", sorted(set(ek.nn.__all__) - OUR_OWN))
def test_names_order_and_defaults(name):
    seed = [("seed", None)] if name in ("dropout", "scaled_dot_product_attention") else []
    assert parameters(getattr(ek.nn, name)) == parameters_in_pytorch(name) + seed
    assert getattr(ek.nn, name).__name__ == name


def test_nn_is_imported_on_first_use():
    code = """
        import sys
        print("einkern.nn" in sys.modules, ek.nn.relu(np.array([-1.0, 2.0])), hasattr(ek, "nm"))
        from einkern.nn import conv2d
        print(conv2d is ek.nn.conv2d, "torch" in sys.modules)
    """
    assert run(code).splitlines() == ["False [0. 2.] False", "True False"]


X = np.linspace(-1, 1, 30, dtype="float32").reshape(2, 3, 5)
WITH_A_NUMBER = {
    "leaky_relu": lambda number: ek.nn.leaky_relu(X, number),
    "softplus": lambda number: ek.nn.softplus(X, beta=number),
    "layer_norm": lambda number: ek.nn.layer_norm(X, [5], eps=number),
    "pad": lambda number: ek.nn.pad(X, (1, 1), value=number),
    "attention": lambda number: ek.nn.scaled_dot_product_attention(X, X, X, scale=number),
    "dropout": lambda number: ek.nn.dropout(X, seed=int(100 * number)),
    "sgd_step": lambda number: ek.nn.sgd_step(X, X, X, number, number, number)[0],
    "adamw_step": lambda number: ek.nn.adamw_step(X, X, X, X * X, int(10 * number), number, (number, number))[0],
}


@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_new_number_compiles_nothing(name):
    first, before = WITH_A_NUMBER[name](0.25), ek.cache_info()
    assert not np.array_equal(WITH_A_NUMBER[name](0.5), first)
    assert ek.cache_info() == before


@pytest.mark.parametrize("op", [ek.nn.sigmoid, ek.nn.relu, ek.nn.tanh], ids=lambda op: op.__name__)
def test_in_place_through_out(op):
    x = X.copy()
    assert op(x, out=x) is x
    np.testing.assert_array_equal(x, op(X))
