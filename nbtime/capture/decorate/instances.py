"""Being told of each new instance of a class and of its later subclasses, once it is built."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

Built = Callable[[Any], None]


class _Init(staticmethod):  # type: ignore[type-arg]
    """Stands in for `__init__` on instances. The class still shows the function itself.

    `%autoreload` writes new code into the function that it finds, which would ruin a wrapper. It
    looks through a static method.
    """

    def __init__(self, owner: Any, built: Built) -> None:
        own = vars(owner).get("__init__") or _inherited_init(owner)
        super().__init__(own.__func__ if isinstance(own, _Init) else own)
        self.built: list[Built] = [*own.built, built] if isinstance(own, _Init) else [built]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        own: Any = self.__func__
        if instance is None:
            return own.__get__(None, owner)

        @functools.wraps(own)
        def init(made: Any, /, *args: Any, **kwargs: Any) -> None:
            own.__get__(made, type(made))(*args, **kwargs)
            if inspect.getattr_static(type(made), "__init__") is self:
                for built in self.built:
                    built(made)

        return types.MethodType(init, instance)


def _inherited_init(owner: Any) -> Callable[..., None]:
    @functools.wraps(owner.__init__)
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        super(owner, self).__init__(*args, **kwargs)

    return init


def watch(cls: type, built: Built) -> None:
    inherited = vars(cls).get("__init_subclass__")

    def init_subclass(subclass: Any, /, **kwargs: Any) -> None:
        if inherited:
            inherited.__get__(None, subclass)(**kwargs)
        else:
            super(cls, subclass).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        type.__setattr__(subclass, "__init__", _Init(subclass, built))

    type.__setattr__(cls, "__init__", _Init(cls, built))
    type.__setattr__(cls, "__init_subclass__", classmethod(init_subclass))
