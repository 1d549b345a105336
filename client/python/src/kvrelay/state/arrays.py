"""Between NumPy and PyTorch, which is imported only when it is needed."""

import importlib.util
from typing import Any

import numpy as np

from kvrelay.state.safetensors import NUMPY_TYPES, NDArray


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def is_torch(tensor: Any) -> bool:
    return hasattr(tensor, "detach")


def to_numpy(tensor: Any) -> NDArray:
    """Shares the memory of a tensor on the CPU."""
    if not is_torch(tensor):
        return np.asarray(tensor)
    import torch

    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy()).view(NUMPY_TYPES["BF16"])
    if tensor.dtype == torch.float8_e4m3fn:
        return np.asarray(tensor.view(torch.int8).numpy()).view(NUMPY_TYPES["F8_E4M3"])
    return np.asarray(tensor.numpy())


def to_torch(array: Any) -> Any:
    if is_torch(array):
        return array
    import torch

    array = np.require(array, requirements=["C", "W"])
    if array.dtype == NUMPY_TYPES["BF16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype == NUMPY_TYPES["F8_E4M3"]:
        return torch.from_numpy(array.view(np.int8)).view(torch.float8_e4m3fn)
    return torch.from_numpy(array)
