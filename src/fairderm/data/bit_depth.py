"""Conversion of samples of more than 8 bits to uint8."""

import numpy as np

UINT16_SCALE = 65535
_INTEGER_SCALES = tuple(2**bit_count - 1 for bit_count in (8, 10, 12, 14, 16))
_MAX_UNIT_LEVEL = 2
_MAX_OVERSHOOT = 0.25  # Of the full scale. Resampling and sharpening leave levels out of range.


def infer_full_scale(levels: np.ndarray) -> int:
    """Return the level that represents white in `levels`.

    PNG and TIFF store 10-, 12- and 14-bit samples in wider types, so the result is the smallest
    usual range that contains them: 1 (floats only), 255, 1023, 4095, 16383 or 65535.

    Raises:
        ValueError: `levels` is not finite, or fits none of these ranges.
    """
    min_level, max_level = float(levels.min()), float(levels.max())
    if not np.isfinite([min_level, max_level]).all():
        raise ValueError(f"its {levels.dtype} samples include NaN or infinity")
    if levels.dtype.kind == "f":
        scales = [1] if max_level <= _MAX_UNIT_LEVEL else []
        scales += [scale for scale in _INTEGER_SCALES if max_level <= scale * (1 + _MAX_OVERSHOOT)]
    else:
        scales = [scale for scale in _INTEGER_SCALES if max_level <= scale]
        if scales and not (levels % 257).any():
            scales = [UINT16_SCALE]  # An 8-bit image that was widened to 16 bits, however dark.
    if not scales or min_level < -_MAX_OVERSHOOT * scales[0]:
        raise ValueError(
            f"its {levels.dtype} samples range from {min_level:g} to {max_level:g}, so the bit "
            "depth is unknown; expected 0 to 1, or unsigned levels of at most 16 bits"
        )
    return scales[0]


def scale_to_uint8(levels: np.ndarray, full_scale: int) -> np.ndarray:
    """Map `levels` linearly from [0, `full_scale`] to uint8, clipping those out of range."""
    scaled = levels * (255 / full_scale)
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
