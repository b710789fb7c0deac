import zlib

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def write_files(tmp_path):
    """Return a function that writes `{relative_path: content}` below `tmp_path` and returns it.

    Content is text, bytes, a pixel array, or None for a random image seeded by its path.
    """

    def write_below_tmp_path(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                rng = np.random.default_rng(zlib.crc32(name.encode()))
                content = rng.integers(256, size=(12, 16, 3), dtype=np.uint8)
            if isinstance(content, np.ndarray):
                Image.fromarray(content).save(path, format=None if path.suffix else "JPEG")
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return write_below_tmp_path
