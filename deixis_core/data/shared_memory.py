"""Sends a worker's samples to the training process through one anonymous shared-memory file.

torch's own transport passes a file descriptor for each tensor, needs space in /dev/shm, and leaves NumPy arrays to
the pipe. Here the arrays of a message are written once and read once, directly into pinned memory. Linux only.
"""

import io
import os
import pickle
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64
# Smaller NumPy arrays are pickled, so that keeping one does not keep the whole message's buffer alive.
_MIN_SHARED_ARRAY_BYTES = 4096


@dataclass(frozen=True)
class SharedMessage:
    pickled: bytes
    """The object, with an offset, size, dtype and shape in place of each array."""
    descriptor: Any
    byte_count: int

    @classmethod
    def from_object(cls, value: Any) -> "SharedMessage":
        """Serialize `value`. This process must stay alive until the receiver has called `read_object`."""
        with os.fdopen(os.memfd_create("deixis-samples"), "wb") as file:
            _Pickler(pickled := io.BytesIO(), file).dump(value)
            file.flush()
            return cls(pickled.getvalue(), DupFd(file.fileno()), file.tell())

    def read_object(self, *, pin_memory: bool = False) -> Any:
        """Return the object, whose arrays are views of one buffer. It can be called only once."""
        buffer = torch.empty(self.byte_count, dtype=torch.uint8, pin_memory=pin_memory)
        with os.fdopen(self.descriptor.detach(), "rb") as file:
            file.seek(0)
            file.readinto(buffer.numpy().data)
        return _Unpickler(self.pickled, buffer).load()


class _Pickler(pickle.Pickler):
    def __init__(self, pickled: io.BytesIO, array_file: io.BufferedWriter) -> None:
        super().__init__(pickled)
        self._array_file = array_file

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            data = value.contiguous().as_strided((value.numel(),), (1,)).view(torch.uint8).numpy()
        elif type(value) is np.ndarray and value.nbytes >= _MIN_SHARED_ARRAY_BYTES and not value.dtype.hasobject:
            data = value.ravel().view(np.uint8)
        else:
            return None
        self._array_file.write(bytes(-self._array_file.tell() % _ALIGNMENT))
        return self._array_file.tell(), self._array_file.write(data.data), value.dtype, tuple(value.shape)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, buffer: Tensor) -> None:
        super().__init__(io.BytesIO(pickled))
        self._buffer = buffer

    def persistent_load(self, reference: Any) -> Any:
        offset, byte_count, dtype, shape = reference
        data = self._buffer[offset : offset + byte_count]
        return (data if isinstance(dtype, torch.dtype) else data.numpy()).view(dtype).reshape(shape)
