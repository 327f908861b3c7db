"""The ops of a small classifier. They live in a module, so that `einkern build` can import them by name."""

from typing import Any

import einkern as ek


def logits(params: dict[str, Any], points: Any) -> Any:
    hidden = ek.nn.gelu(ek.nn.linear(points, params["w1"], params["b1"]))
    return ek.nn.linear(hidden, params["w2"], params["b2"])


@ek.op
def train_step(params: dict[str, Any], points: Any, labels: Any, rate: float) -> Any:
    loss, gradients = ek.value_and_grad(lambda params: ek.nn.cross_entropy(logits(params, points), labels))(params)
    return {name: params[name] - rate * gradients[name] for name in params}, loss


@ek.op
def predict(params: dict[str, Any], points: Any) -> Any:
    return ek.argmax(logits(params, points), axis=1)
