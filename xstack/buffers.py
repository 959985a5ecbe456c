"""Large arrays that one thread's tasks hand on to each other."""

import threading
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class Buffers(threading.local):
    """Named scratch arrays, freed with this object.

    The system zeroes fresh memory page by page, which in a virtual machine costs as much as filtering it.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, ()

    def empty(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
        """An array of stale values, which lasts until this thread next asks for `name`."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if name not in vars(self) or len(vars(self)[name]) < size:
            vars(self).pop(name, None)
            vars(self)[name] = np.empty(size, np.uint8)
        return vars(self)[name][:size].view(dtype).reshape(shape)

    def zeros(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
        array = self.empty(name, shape, dtype)
        array.view(np.uint8).fill(0)
        return array
