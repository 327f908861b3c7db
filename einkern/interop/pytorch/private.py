"""All of PyTorch's private interfaces that eager calls need, so that a release without one is refused at once."""

from typing import Any

import torch

from einkern.interop.releases import OLDEST_TORCH, private_parts_of

with private_parts_of(torch, OLDEST_TORCH):
    transforms_are_active = torch._C._are_functorch_transforms_active
    unwrap_if_dead = torch._C._functorch.unwrap_if_dead
    dispatch_modes = torch._C._len_torch_dispatch_stack
    jit_tracer = torch._C._get_tracing_state
    below_autograd = torch._C._AutoDispatchBelowAutograd
    is_zero_tensor = torch.Tensor._is_zerotensor
    check: Any = torch._check
    requires_grad: Any = torch._C.TensorBase.requires_grad
    forward_ad: Any = torch.autograd.forward_ad
    assert isinstance(forward_ad._current_level, int)
