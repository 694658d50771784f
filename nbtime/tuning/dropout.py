"""Switching dropout off, to compare two runs whose masks differ."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nbtime.capture.core.session import Undo
from nbtime.capture.torch_private import private

_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout".split()
#: The position and the keyword of each function's probability.
_PROBABILITY: dict[Any, tuple[int, str]] = {
    **{getattr(functional, name): (1, "p") for name in _DROPOUTS},
    torch.dropout: (1, "p"),
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}


class WithoutDropout(TorchFunctionMode):
    """Unlike `model.eval()`, this leaves batch norm and the choice of kernels alone."""

    def switch_on(self, undo: Undo) -> None:
        """An interrupt could skip a `with` statement's exit, and leave dropout off for good."""
        undo.push(self._switch_off)
        self.__enter__()

    def _switch_off(self) -> None:
        if private.innermost_function_mode() is self:
            self.__exit__(None, None, None)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _PROBABILITY:
            position, keyword = _PROBABILITY[func]
            if len(args) > position:
                args = (*args[:position], 0.0, *args[position + 1 :])
            else:
                kwargs = {**kwargs, keyword: 0.0}
        return func(*args, **kwargs)
