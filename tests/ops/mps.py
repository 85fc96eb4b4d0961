"""Makes the emulated Metal device's tensors refuse what MPS refuses, so tests hold on a Mac."""

import torch

LACKING = {torch.float64, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2}


def _cannot_resize(_):
    raise RuntimeError("MPS cannot resize a storage")


class OnMps(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if func is torch.Tensor.cpu:
                return result.as_subclass(torch.Tensor)
            if func is torch.Tensor.untyped_storage:
                result.resize_ = _cannot_resize
            if type(result) is torch.Tensor and not any(result is given for given in args):
                return on_device(result)
            return result


def on_device(tensor):
    if tensor.dtype in LACKING:
        raise TypeError(f"MPS has no {tensor.dtype}")
    return tensor.as_subclass(OnMps)
