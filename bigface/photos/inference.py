"""The interface between the detector and descriptor networks and an inference back end."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from bigface.linalg.blocks import Array


class InferenceSession(ABC):
    """A network that takes images. Any number of threads may call one session concurrently."""

    @abstractmethod
    def run_batch(self, images: Iterable[Array], thread_count: int = 1) -> list[Array]:
        """Run the network on each image.

        Parameters
        ----------
        images : iterable of uint8 ndarray of shape (height, width, 3)
            RGB pixels. The session applies the network's scaling and channel order.
        thread_count : int, default 1
            The number of CPU threads for this call.

        Returns
        -------
        list of ndarray
            For each image, the network's first output, in the shape that it has for a batch of size 1.
        """
