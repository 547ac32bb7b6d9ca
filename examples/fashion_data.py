"""Reads Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando (MIT licence)."""

import gzip
from pathlib import Path

import numpy as np

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def load(split, folder=DEBIAN_FOLDER):
    """The float32 images [N, 28, 28, 1] in [0, 1] and int32 labels of "train" or "test"."""
    prefix = {"train": "train", "test": "t10k"}[split]
    images = _read_idx(Path(folder) / f"{prefix}-images-idx3-ubyte.gz")
    labels = _read_idx(Path(folder) / f"{prefix}-labels-idx1-ubyte.gz")
    return images[..., None] / np.float32(255), labels.astype(np.int32)


def _read_idx(path):
    if path.exists():
        content = gzip.decompress(path.read_bytes())
    elif path.with_suffix("").exists():
        content = path.with_suffix("").read_bytes()
    else:
        raise FileNotFoundError(
            f"There is no {path}. Run `apt-get install dataset-fashion-mnist`, or name a folder "
            "with the four files from https://github.com/zalandoresearch/fashion-mnist."
        )
    rank = content[3]
    shape = np.frombuffer(content, ">u4", rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)
