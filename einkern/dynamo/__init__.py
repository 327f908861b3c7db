"""The back end of `torch.compile`: from Dynamo's graphs to kernels."""

import einkern.interop.pytorch  # noqa: F401  (registers tensors with the runtime)
from einkern.dynamo.backend import backend as backend
