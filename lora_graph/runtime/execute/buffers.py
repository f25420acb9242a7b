"""Where arrays lie, and how ONNX Runtime reaches them."""

import math
import mmap
from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

Arrays = dict[str, np.ndarray]

view = ort.OrtValue.ortvalue_from_numpy  # It shares the memory of a contiguous array.


def zeros(shape: Sequence[int], dtype: str) -> np.ndarray:
    """Only the pages that get written take memory, and all go back to the system afterwards."""
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype, count).reshape(shape)
