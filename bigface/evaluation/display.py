"""Formatting of rates, labels and images for tables, plots and reports."""

import numpy as np

from bigface.linalg.blocks import Array


def format_percent(fraction: float) -> str:
    """Format ``fraction`` with one decimal, or with two within 1% of 0 or 1, so that a small error rate shows."""
    return f"{fraction:.2%}" if 0 < min(fraction, 1 - fraction) < 0.01 else f"{fraction:.1%}"


def truncate_label(label: str, max_length: int) -> str:
    """Shorten ``label`` to ``max_length`` with a central ellipsis, as long labels often differ only at the end."""
    if len(label) <= max_length:
        return label
    prefix_length = max_length // 2 - 1
    suffix_length = (max_length + 1) // 2 - 2
    return f"{label[:prefix_length]}...{label[-suffix_length:]}"


def to_display_image(image: Array) -> Array:
    """Return ``image`` as uint8, without a channel axis of length 1. Other dtypes are min-max scaled to 0..255."""
    image = image[..., 0] if image.shape[2:] == (1,) else image
    if image.dtype == np.uint8:
        return image
    values = image.astype(float)
    return np.rint(255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
