"""Crops of the photographs that ship with scikit-image and scikit-learn."""

import functools

import numpy as np
import skimage.data
import skimage.transform
import sklearn.datasets

from lowerax import zoo


@functools.cache
def _photos():
    names = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field")
    photos = [getattr(skimage.data, name)() for name in names]
    return [
        *photos,
        skimage.data.stereo_motorcycle()[0],
        *sklearn.datasets.load_sample_images().images,
    ]


@functools.cache
def crops(count, seed, size=224):
    """Squares of random place and extent, normalised for the zoo's networks."""
    rng = np.random.default_rng(seed)
    squares = []
    for index in range(count):
        photo = _photos()[index % len(_photos())]
        extent = int(min(photo.shape[:2]) * rng.uniform(0.5, 1))
        top, left = (rng.integers(length - extent + 1) for length in photo.shape[:2])
        square = photo[top : top + extent, left : left + extent]
        squares.append(skimage.transform.resize(square, (size, size), anti_aliasing=False))
    return zoo.normalize(np.stack(squares))
