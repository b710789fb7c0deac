"""A process-wide bound on the memory of images that are decoded concurrently.

Large images are decoded on a few dedicated threads. A semaphore would not suffice: glibc keeps
freed memory in each thread's arena, so the process would grow with every thread that took a turn.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from PIL import Image

_MIB = 2**20
_MAX_INLINE_BYTES = 16 * _MIB
_THREAD_COUNTS_BY_MAX_BYTES = {64 * _MIB: 6, 256 * _MIB: 2, math.inf: 1}
# Peak bytes per pixel: the decoded image, and its transposed or converted copies.
_BYTES_PER_PIXEL = 10
_BYTES_PER_HIGH_DEPTH_PIXEL = 24
_POOLS: dict[float, ThreadPoolExecutor] = {}


def _create_pools() -> None:
    for max_bytes, thread_count in _THREAD_COUNTS_BY_MAX_BYTES.items():
        _POOLS[max_bytes] = ThreadPoolExecutor(thread_count, "decoder")


_create_pools()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_create_pools)  # A forked child has no worker threads.


def run_decoder[Result](image: Image.Image, decode: Callable[[], Result]) -> Result:
    """Return `decode()`, called on the thread pool for the size of `image`, and close `image`.

    Args:
        image: An image that is open but not yet decoded.
        decode: Decodes and converts `image`. It must not call `run_decoder`.
    """

    def decode_and_close() -> Result:
        with closing(image):
            return decode()

    byte_count = _estimate_peak_bytes(image)
    if byte_count <= _MAX_INLINE_BYTES:
        return decode_and_close()
    pool = next(pool for max_bytes, pool in _POOLS.items() if byte_count <= max_bytes)
    return pool.submit(decode_and_close).result()


def _estimate_peak_bytes(image: Image.Image) -> int:
    is_high_depth = image.mode.startswith(("I", "F")) or image.format == "DICOM"
    pixel_bytes = _BYTES_PER_HIGH_DEPTH_PIXEL if is_high_depth else _BYTES_PER_PIXEL
    pixel_count = image.width * image.height
    if image.info.get("progressive"):
        # libjpeg buffers each 16-bit coefficient, even when it decodes at a reduced scale.
        scale = (getattr(image, "decoderconfig", ()) or (1,))[0]
        return pixel_count * (pixel_bytes + 2 * len(image.getbands()) * scale**2)
    return pixel_count * pixel_bytes
