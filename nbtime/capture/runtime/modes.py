"""The torch modes of a cell, for code that runs later or on another thread to go back into."""

import contextlib
from collections.abc import Iterator

import torch

from nbtime.capture.runtime import devices


class Modes:
    def __init__(self) -> None:
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._device, self._dtype = torch.get_default_device(), torch.get_default_dtype()
        self._threads = torch.get_num_threads()
        kinds = ("cpu", "cuda", "xpu", "mps", devices.custom_backend_name())
        self._autocast = {
            k: torch.get_autocast_dtype(k) for k in kinds if torch.is_autocast_enabled(k)
        }

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            if self._device != torch.get_default_device():
                stack.enter_context(self._device)
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
            if self._threads != torch.get_num_threads():
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self._threads)
            yield
