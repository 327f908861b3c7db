"""Defines `einkern::run` as soon as PyTorch is there, since a saved graph may be loaded before any op is called.

`import einkern` imports this, so the kernels are imported only when they first run.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from einkern.interop.releases import OLDEST_TORCH, release_of

_libraries: list[Any] = []  # an operator lasts as long as its library


def define_with_torch() -> None:
    if not sys.modules.get("torch"):
        return sys.meta_path.insert(0, _Watch())
    import torch  # waits, if another thread is half way through it

    # If PyTorch's own import led here, the first tensor that an op is given defines the operator.
    if not getattr(torch.__spec__, "_initializing", False):
        _define(torch)


def _define(torch: ModuleType) -> None:
    if _libraries or not isinstance(getattr(torch, "__version__", None), str) or release_of(torch) < OLDEST_TORCH:
        return  # the first tensor that an op is given says what is wrong
    _libraries.append(library := torch.library.Library("einkern", "DEF"))
    library.define("run(str handle, Tensor[] tensors) -> Tensor[]", tags=torch.Tag.needs_exact_strides)
    torch.library.register_kernel("einkern::run", ["cpu", "cuda"], _kernel("run"), lib=library)
    torch.library.register_fake("einkern::run", _kernel("empty_results"), lib=library)
    library.impl("run", _kernel("follow_gradients"), "Autograd")


def _kernel(name: str) -> Callable[[str, Any], Any]:
    def kernel(handle: str, tensors: Any) -> Any:
        import einkern.interop.pytorch.kernels as kernels

        return getattr(kernels, name)(handle, tensors)

    return kernel


class _Watch:
    """A finder that leaves the finding to the others, and adds a step to PyTorch's loader."""

    _is_asking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if execute := getattr(spec and spec.loader, "exec_module", None):

            def execute_and_define(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve many modules
                    _define(module)

            spec.loader.exec_module = execute_and_define
        return spec  # type: ignore[no-any-return]
