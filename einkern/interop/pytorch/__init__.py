"""PyTorch. Importing this package registers tensors with the runtime."""

import torch

from einkern.interop.pytorch.calls import Tensors
from einkern.interop.pytorch.private import requires_grad
from einkern.runtime.native import native
from einkern.runtime.threads import borrow_threads_from

TENSORS = Tensors()

native().host(torch.Tensor, torch.nn.Parameter, (requires_grad.__get__, torch.Tensor.is_neg))
borrow_threads_from(torch._C.__file__)
