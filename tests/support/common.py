"""Short ways to lower a function and to judge the result."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import lowerax


def array(values):
    return jnp.asarray(values, jnp.float32)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def conv(x, w, stride=1, padding="VALID", **options):
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (stride, stride), padding, dimension_numbers=layouts, **options
    )


def lower(fn, **options):
    return lowerax.lower(fn, **{"target": "cortex-a76", "precision": "int8", **options})


def calibrated(fn, *args, **options):
    return lower(fn, **options).calibrate([args])


def kinds(plan, *, skip=("quantize", "dequantize", "reshape")):
    return [
        op.kind + (f"+{op.activation}" if op.activation else "")
        for op in plan.ops
        if op.kind not in skip
    ]


def on_host(plan):
    return [op for op in plan.ops if not op.on_device]


def flat(tree):
    return np.concatenate([np.ravel(leaf).astype(np.float64) for leaf in jax.tree.leaves(tree)])


def sqnr_db(got, expected):
    got, expected = flat(got), flat(expected)
    return 10 * (np.log10(np.sum(expected**2)) - np.log10(np.sum((got - expected) ** 2) + 1e-300))


def assert_within_steps(got, expected, steps=1):
    """A step is 1/255 of the expected values' range, with zero inside it."""
    expected = flat([np.asarray(expected)])
    step = (max(expected.max(), 0) - min(expected.min(), 0)) / 255
    np.testing.assert_allclose(flat(got), expected, rtol=0, atol=steps * step * 1.001)


def assert_same_trees(got, expected, tolerance=1e-5):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        a, b = (np.asarray(x).astype(np.complex128) for x in (a, b))
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)
