"""Choosing the origin about which cosines are computed, for classes of very unequal size."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bigface.estimators.whitening import shrink_mean
from bigface.linalg.blocks import Array, Block
from bigface.linalg.projection import Projection


def center_on_identities(projection: Projection, block: Block, label_indices: Array, shrinks: bool) -> Projection:
    """Replace the projection's mean by the mean of the class means of ``block``. ``shrinks`` applies `shrink_mean`.

    The mean of all rows is close to an identity that has most of them, and subtracting it erases that identity.
    """
    class_indices = np.unique(label_indices)

    def iter_class_means() -> Iterator[Array]:
        for class_index in class_indices:
            class_block = block[np.flatnonzero(label_indices == class_index)]
            if projection.kernel:
                class_block = projection.kernel(class_block)
            yield np.asarray(class_block.mean(axis=0, dtype=float)).ravel()

    mean = np.asarray(sum(iter_class_means())) / len(class_indices)
    if shrinks:
        between_variance = np.mean([np.square(class_mean - mean).sum() for class_mean in iter_class_means()])
        mean = shrink_mean(mean, float(between_variance), len(class_indices))
    return replace(projection, mean=mean)
