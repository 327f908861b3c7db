"""PyTorch. Importing this package registers tensors with the runtime, and `einkern::run` with the dispatcher."""

import torch

from einkern.interop.pytorch.calls import Tensors
from einkern.runtime.native import native
from einkern.runtime.threads import borrow_threads_from

TENSORS = Tensors()

native().host(
    torch.Tensor, torch.nn.Parameter, (vars(torch._C.TensorBase)["requires_grad"].__get__, torch.Tensor.is_neg)
)
borrow_threads_from(torch._C.__file__)
