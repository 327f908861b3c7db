"""Runs PyTorch's own samples of its operators through the back end, and compares with eager, forward and backward.

    python tests/dynamo/opinfo.py [NAME ...] [--samples N] [--dtype int64] [--dynamic] [--part 0/2]

With no names it takes all operators, which needs about five minutes for each type.
"""

import argparse
import collections
import re
import warnings

import torch
from torch.testing._internal import common_methods_invocations, common_utils
from torch.testing._internal.opinfo import core
from torch.utils._pytree import tree_leaves, tree_map_only

OPERATORS = {info.full_name: info for info in common_methods_invocations.op_db}
# It sets a seed round a random operator, in a way that Dynamo cannot trace.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
# It looks for a `unittest` case in the stack, at a tenth of a second a time.
common_utils.extract_test_fn = core.extract_test_fn = lambda: None

# Their results are random or undefined, so only the shapes and types can be compared.
UNREPEATABLE = re.compile(
    r"bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal|rand|uniform|(new_)?empty|resize_"
    r"|nn.functional.(dropout|alpha_dropout|rrelu|feature_alpha_dropout.with_train)"
)
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def samples_of(name, dtype, count):
    """So many, spread evenly from the last. Each is (input, args, kwargs)."""
    info = OPERATORS[name]
    is_followed = info.supports_autograd and dtype.is_floating_point and dtype in info.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    every = [each for each in info.sample_inputs("cpu", dtype, requires_grad=is_followed) if not drops(name, each)]
    return [(each.input, each.args, each.kwargs) for each in every[:: -max(len(every) // count, 1)][:count]]


def drops(name, sample):
    """Attention with dropout."""
    rates = (rate for rate in (*sample.args, sample.kwargs.get("dropout_p")) if isinstance(rate, float))
    return "attention" in name and any(0 < rate < 1 for rate in rates)


def results_and_gradients(function, samples):
    """For each sample."""
    results = [tree_leaves(each) for each in function(tree_map_only(torch.Tensor, fresh, samples))]
    inputs = [[leaf for leaf in tree_leaves(each) if wants_gradient(leaf)] for each in samples]
    followed = list(filter(wants_gradient, tree_leaves(results)))
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(each.shape, generator=generator).to(each.dtype) for each in followed]
    if not followed:
        return [(each, []) for each in results]
    found = iter(torch.autograd.grad(followed, tree_leaves(inputs), cotangents, materialize_grads=True))
    return [(each, [next(found) for _ in leaves]) for each, leaves in zip(results, inputs, strict=True)]


def wants_gradient(leaf):
    return torch.is_tensor(leaf) and leaf.requires_grad


def fresh(tensor):
    """An operator may write to an argument, as to a running mean."""
    return tensor if tensor.requires_grad or not tensor.is_contiguous() or tensor._is_view() else tensor.clone()


def compare(cases, backend="einkern", dynamic=False):
    """`cases` has the samples of each operator. They all go into one graph, and nothing may fall back."""
    names = [name for name, samples in cases.items() for _ in samples]
    samples = [sample for each in cases.values() for sample in each]
    functions = [OPERATORS[name].op for name in names]

    def run(samples):
        return [function(x, *args, **kwargs) for function, (x, args, kwargs) in zip(functions, samples, strict=True)]

    torch.compiler.reset()
    options = {"fallback": False} if backend == "einkern" else None
    compiled = torch.compile(run, backend=backend, options=options, fullgraph=True, dynamic=dynamic)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        got = results_and_gradients(compiled, samples)
    for name, sample, *pair in zip(names, samples, got, results_and_gradients(run, samples), strict=True):
        pair = tree_map_only(torch.Tensor, torch.zeros_like, pair) if UNREPEATABLE.match(name) else pair
        for ours, theirs in zip(*map(tree_leaves, pair), strict=True):
            tolerance = max(TOLERANCES.get(getattr(leaf, "dtype", None), 0) for leaf in (theirs, *tree_leaves(sample)))
            note = f"{name}: {{}}".format
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True, msg=note)


def verdict(name, dtype, count, dynamic):
    if dtype not in OPERATORS[name].supported_dtypes("cpu") or not (samples := samples_of(name, dtype, count)):
        return "untried", "no samples"
    try:
        compare({name: samples}, dynamic=dynamic)
        return "right", ""
    except Exception as problem:
        text = " ".join(f"{type(problem).__name__}: {problem}".split())
    if "cannot be compiled" in text:
        return "lacking", text.partition("is False: ")[2]
    try:
        compare({name: samples_of(name, dtype, count)}, "aot_eager", dynamic)
    except Exception:
        return "untried", f"PyTorch's own back end fails too: {text}"
    return "wrong" if text.startswith("AssertionError") else "failed", text


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--part", default="0/1", help="which of how many processes this is")
    options = parser.parse_args()
    first, step = map(int, options.part.split("/"))
    warnings.simplefilter("ignore")
    tally = collections.Counter()
    for name in options.names[first::step]:
        outcome, text = verdict(name, getattr(torch, options.dtype), options.samples, options.dynamic)
        tally[outcome] += 1
        print(f"{outcome:8} {name} {text[:300]}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))
    return bool(tally["wrong"] or tally["failed"])


if __name__ == "__main__":
    raise SystemExit(main())
