"""Synthetic face-like drawings, for the demo, examples and tests. They show no real person."""

import numpy as np

from bigface.linalg.blocks import Array

# The center (x, y), the radii (x, y) and the darkness of each facial feature. Those with x != 0 are mirrored.
_FACIAL_FEATURES = np.array(
    [
        [0.00, -0.75, 0.60, 0.25, 0.70],  # hair
        [0.28, -0.33, 0.17, 0.04, 0.55],  # brows
        [0.27, -0.17, 0.11, 0.06, 0.75],  # eyes
        [0.00, 0.12, 0.09, 0.13, 0.30],  # nose
        [0.00, 0.45, 0.24, 0.06, 0.60],  # mouth
        [0.38, 0.22, 0.14, 0.16, 0.15],  # cheeks
    ]
)
# The standard deviation of the centers between identities.
_CENTER_DEVIATION = 0.05


def synthetic_faces(
    people: int = 20, each: int = 10, size: tuple[int, int] = (32, 32), seed: int = 0
) -> tuple[Array, Array]:
    """Generate grayscale drawings of synthetic identities, with varied lighting, pose and noise.

    Parameters
    ----------
    people : int
        The number of identities.
    each : int
        The number of images of each identity.
    size : tuple of (int, int)
        The width and height of an image, in pixels.
    seed : int
        The seed of the random generator.

    Returns
    -------
    images : ndarray of uint8, of shape (people * each, height, width)
        The images, grouped by identity.
    names : ndarray of str, of shape (people * each,)
        The label of each image, such as ``"synthetic-007"``.

    Examples
    --------
    >>> import bigface as bf
    >>> X, y = bf.synthetic_faces(people=3, each=2, size=(16, 24))
    >>> X.shape, str(y[-1])
    ((6, 24, 16), 'synthetic-002')
    """
    width, height = size
    rng = np.random.default_rng(seed)
    images = np.empty((people, each, height, width), np.uint8)
    for identity_images in images:
        features = _FACIAL_FEATURES + _CENTER_DEVIATION * rng.normal(size=_FACIAL_FEATURES.shape)
        # The radii and the darkness vary by a positive factor instead.
        features[:, 2:] = _FACIAL_FEATURES[:, 2:] * rng.lognormal(0, 0.25, (len(_FACIAL_FEATURES), 3))
        head_radii = rng.uniform([0.6, 0.8], [0.8, 0.95])
        identity_images[...] = _draw_faces(features, head_radii, identity_images.shape, rng)
    labels = np.repeat([f"synthetic-{index:03d}" for index in range(people)], each)
    return images.reshape(-1, height, width), labels


def _draw_faces(features: Array, head_radii: Array, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return float images of one identity, of ``shape`` (n, height, width). ``features`` is like `_FACIAL_FEATURES`."""
    image_count, height, width = shape

    def sample_jitter(deviation: float) -> Array:
        return rng.normal(0, deviation, (image_count, 1, 1))

    x = np.linspace(-1, 1, width) + sample_jitter(0.02)
    y = np.linspace(-1, 1, height)[:, None] + sample_jitter(0.02)
    reflectance = 1 / (1 + np.exp(8 * ((x / head_radii[0]) ** 2 + (y / head_radii[1]) ** 2 - 1)))
    for center_x, center_y, radius_x, radius_y, darkness in features:
        offset_x = (np.abs(x) - abs(center_x)) / radius_x
        offset_y = (y - center_y + sample_jitter(0.008)) / radius_y
        reflectance = reflectance * (1 - min(darkness, 0.9) * np.exp(-(offset_x**2) - offset_y**2))
    lighting = 1 + sample_jitter(0.1) + sample_jitter(0.2) * x + sample_jitter(0.1) * y
    return np.clip((30 + 170 * reflectance) * lighting + rng.normal(0, 3, shape), 0, 255)
