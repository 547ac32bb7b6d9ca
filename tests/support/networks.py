"""Seeded networks with closed-over weights. Each takes a batch of any size."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LAYOUTS = ("NHWC", "HWIO", "NHWC")
_ACTIVATIONS = (
    *[jax.nn.relu, jax.nn.relu6, lambda x: x] * 3,
    *(jax.nn.sigmoid, jnp.tanh, jax.nn.hard_swish, jax.nn.hard_sigmoid, jax.nn.silu),
    functools.partial(jax.nn.leaky_relu, negative_slope=0.1),
    functools.partial(jax.nn.gelu, approximate=False),
    lambda x: jnp.clip(x, -1, 1.5),
)


class _Layers:
    """Each method draws a function of images whose samples have `shape`."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def weights(self, *shape):
        w = self.rng.normal(0, (2 / np.prod(shape[:-1])) ** 0.5, shape).astype(np.float32)
        return w, self.rng.normal(0, 0.2, shape[-1]).astype(np.float32)

    def padding(self, shape, spans):
        fits = all(span <= extent for span, extent in zip(spans, shape, strict=False))
        symmetric = [(span // 2, span // 2) for span in spans]
        return self.pick("SAME", symmetric, *["VALID"] * fits)

    def conv(self, shape, channels=None, groups=1, keep_size=False):
        window = self.pick((1, 1), (3, 3), (3, 3), (5, 5), (1, 3), (2, 2))
        stride = 1 if keep_size or min(shape[:2]) < 5 else self.pick(1, 1, 2)
        gap = self.pick(1, 1, 1, 2) if stride == 1 else 1
        spans = [(taps - 1) * gap + 1 for taps in window]
        padding = "SAME" if keep_size else self.padding(shape, spans)
        w, bias = self.weights(*window, shape[2] // groups, channels or self.integer(3, 24))
        activation = self.pick(*_ACTIVATIONS)

        def layer(x):
            y = lax.conv_general_dilated(
                x, w, (stride, stride), padding, None, (gap, gap), _LAYOUTS, groups
            )
            return activation(y + bias[None, None, None])

        return layer

    def depthwise(self, shape):
        return self.conv(shape, shape[2] * self.pick(1, 1, 2), groups=shape[2])

    def grouped(self, shape):
        groups = next((n for n in (2, 3) if shape[2] % n == 0), 1)
        return self.conv(shape, groups * self.integer(2, 6), groups)

    def transposed(self, shape):
        taps, padding = self.integer(2, 4), self.pick("SAME", "VALID")
        w, bias = self.weights(taps, taps, shape[2], self.integer(3, 12))
        return lambda x: jax.nn.relu(
            lax.conv_transpose(x, w, (2, 2), padding) + bias[None, None, None]
        )

    def resize(self, shape):
        method, size = self.pick("nearest", "linear"), (2 * shape[0], 2 * shape[1], shape[2])
        return lambda x: jax.image.resize(x, (len(x), *size), method)

    def pool(self, shape):
        window, strides = (self.integer(2, 3),) * 2, (self.integer(1, 2),) * 2
        pool = self.pick(
            nn.max_pool, nn.avg_pool, functools.partial(nn.avg_pool, count_include_pad=False)
        )
        padding = self.padding(shape, window)
        return lambda x: pool(x, window, strides, padding)

    def residual(self, shape):
        branch = self.conv(shape, shape[2], keep_size=True)
        combine = self.pick(jnp.add, jnp.add, jnp.add, jnp.subtract, jnp.multiply, jnp.maximum)
        activation = self.pick(jax.nn.relu, lambda x: x)
        return lambda x: activation(combine(x, branch(x)))

    def excite(self, shape):
        squeeze, expand = self.dense(shape[2], 4), self.dense(4, shape[2])
        gate = self.pick(jax.nn.sigmoid, jax.nn.hard_sigmoid)
        return lambda x: x * gate(expand(jnp.tanh(squeeze(x.mean((1, 2))))))[:, None, None]

    def branches(self, shape):
        first, second = (self.conv(shape, keep_size=True) for _ in range(2))
        return self.pick(
            lambda x: jnp.concatenate([first(x), second(x)], -1),
            lambda x: jnp.concatenate([x, first(x)], -1),
        )

    def rearrange(self, shape):
        return self.pick(
            lambda x: x.transpose(0, 2, 1, 3),
            lambda x: jnp.pad(x, [(0, 0), (1, 0), (0, 2), (0, 1)]),
            lambda x: x[:, shape[0] // 4 :, ::2],
        )

    def dense(self, depth, width):
        w, bias = self.weights(depth, width)
        return lambda x: x @ w + bias[None]

    def inner(self, shape):
        growing = (self.transposed, self.resize) if max(shape[:2]) < 12 else ()
        common = (self.conv, self.depthwise, self.residual, self.pool) * 2
        others = (self.grouped, self.excite, self.branches, self.rearrange)
        return self.pick(*common, *others, *growing)(shape)

    def head(self, shape):
        classes = self.integer(2, 20)
        pooled, flat = self.dense(shape[2], classes), self.dense(int(np.prod(shape)), classes)
        return self.pick(
            lambda x: x,
            lambda x: pooled(x.mean((1, 2))),
            lambda x: flat(x.reshape(len(x), -1)),
            lambda x: jax.nn.softmax(pooled(x.mean((1, 2)))),
        )


def random_network(seed):
    """A function of NHWC images with 3 to 7 blocks, and the shape of a batch of one."""
    draw = _Layers(seed)
    input_shape = (1, draw.integer(7, 16), draw.integer(7, 16), draw.integer(1, 8))
    layers, x = [], jax.ShapeDtypeStruct(input_shape, np.float32)
    for make in (draw.conv, *[draw.inner] * draw.integer(1, 5), draw.head):
        layers.append(make(x.shape[1:]))
        x = jax.eval_shape(layers[-1], x)

    def network(images):
        return functools.reduce(lambda x, layer: layer(x), layers, images)

    return network, input_shape


class _UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        def block(x, width):
            return nn.relu(nn.Conv(width, (3, 3))(x))

        top = block(x, 8)
        middle = block(nn.max_pool(top, (2, 2), (2, 2)), 16)
        bottom = block(nn.max_pool(middle, (2, 2), (2, 2)), 32)
        x = nn.ConvTranspose(16, (2, 2), (2, 2))(bottom)
        x = block(jnp.concatenate([x, middle], -1), 16)
        x = jax.image.resize(x, (*top.shape[:3], 16), "linear")
        x = block(jnp.concatenate([x, top], -1), 8)
        return nn.sigmoid(nn.Conv(2, (1, 1))(x))


@functools.cache
def unet():
    """A small U-Net for images whose sides divide by 4, and the shape of a batch of one."""
    input_shape, rng = (1, 64, 64, 3), np.random.default_rng(0)
    images = jax.ShapeDtypeStruct(input_shape, np.float32)

    def draw(leaf):
        deviation = (2 / np.prod(leaf.shape[:-1])) ** 0.5 if leaf.ndim > 1 else 0.1
        return rng.normal(0, deviation, leaf.shape).astype(np.float32)

    variables = jax.tree.map(draw, jax.eval_shape(_UNet().init, jax.random.key(0), images))

    def network(images):
        return _UNet().apply(variables, images)

    return network, input_shape
