"""Trains a small CNN on scikit-learn's digits, and runs it as a Cortex-A76 would in int8."""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import lowerax


class CNN(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.relu(nn.Conv(16, (3, 3), name="stem")(images))
        x = nn.relu(x + nn.Conv(16, (3, 3), name="block")(x))
        x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(10, name="head")(x.reshape(len(x), -1))


def train(model, images, labels, steps=400):
    optimizer = optax.adam(3e-3)

    @jax.jit
    def step(params, state, images, labels):
        def loss(params):
            logits = model.apply(params, images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    params = model.init(jax.random.key(0), images[:1])
    state = optimizer.init(params)
    for batch in np.random.default_rng(0).integers(len(images), size=(steps, 64)):
        params, state = step(params, state, images[batch], labels[batch])
    return params


def main():
    digits = load_digits()
    images = digits.images[..., None].astype(np.float32) / 16
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, digits.target, random_state=0
    )
    model = CNN()
    params = train(model, train_images, train_labels)

    @lowerax.lower(target="cortex-a76", precision="int8")
    def predict(params, images):
        return model.apply(params, images)

    predict.calibrate(np.split(train_images[:256], 4), weights=params)

    print(predict.program(params, test_images[:1]), end="\n\n")
    for name, function in (("float32", predict.fn), ("int8", predict)):
        accuracy = np.mean(function(params, test_images).argmax(1) == test_labels)
        print(f"{name:>7} accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
