"""ResNet-18 as a PyTorch user would port it: plain `lax`, NCHW images and OIHW filters."""

import jax
import numpy as np
from jax import lax


def from_nhwc(images):
    return np.ascontiguousarray(np.transpose(images, (0, 3, 1, 2)))


def from_zoo(variables):
    """The variables of `zoo.resnet18`, with their filters turned from HWIO to OIHW."""
    return jax.tree.map(lambda w: w.transpose(3, 2, 0, 1) if w.ndim == 4 else w, variables)


def resnet18(variables, images):
    params, stats = variables["params"], variables["batch_stats"]
    x = jax.nn.relu(_conv_norm(params, stats, images, "conv1", "bn1", 2))
    padding = ((0, 0), (0, 0), (1, 1), (1, 1))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for name in sorted(name for name in params if name.startswith("layer")):
        x = _block(params[name], stats[name], x)
    return x.mean((2, 3)) @ params["fc"]["kernel"] + params["fc"]["bias"][None]


def _block(params, stats, x):
    stride = 2 if "downsample_0" in params else 1
    y = jax.nn.relu(_conv_norm(params, stats, x, "conv1", "bn1", stride))
    y = _conv_norm(params, stats, y, "conv2", "bn2", 1)
    if stride > 1:
        x = _conv_norm(params, stats, x, "downsample_0", "downsample_1", stride)
    return jax.nn.relu(y + x)


def _conv_norm(params, stats, x, conv, norm, stride):
    w = params[conv]["kernel"]
    y = lax.conv_general_dilated(x, w, (stride, stride), [(w.shape[2] // 2,) * 2] * 2)
    n = {name: v[None, :, None, None] for name, v in {**params[norm], **stats[norm]}.items()}
    return (y - n["mean"]) * (lax.rsqrt(n["var"] + 1e-5) * n["scale"]) + n["bias"]
