import torch
from oracles import arrays

MODULE = """
@ek.checkpoint
def layer(x, w):
    return ek.tanh(x @ w) @ w
"""


def test_a_checkpoint_is_built_by_name_with_its_backward(project):
    with (project.folder / "flow.py").open("a") as module:
        module.write(MODULE)
    project.build('[[op]]\nname = "flow:layer"\nargs = ["f64[2,3]", "f64[3,3]"]\nbackward = true\n')
    x, w = (torch.tensor(each, requires_grad=True) for each in arrays((2, 3), (3, 3)))
    found = [torch.autograd.grad(y.sum(), (x, w)) for y in (project.deploy().layer(x, w), (x @ w).tanh() @ w)]
    torch.testing.assert_close(*found, rtol=1e-10, atol=1e-11)
