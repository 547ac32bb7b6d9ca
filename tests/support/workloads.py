"""The zoo's transformers on realistic inputs. Each gives a function, its weights and its inputs."""

import functools

import jax
import jax.numpy as jnp

from lowerax import zoo
from tests.support import texts
from tests.support.photos import crops

_distilbert, _gpt2 = (functools.lru_cache(maxsize=1)(load) for load in (zoo.distilbert, zoo.gpt2))


def distilbert(batch):
    model, variables = _distilbert()
    return model.apply, variables, tuple(jnp.asarray(x[:batch]) for x in texts.bert_batch(128))


def vit():
    model, variables = zoo.vit()
    return model.apply, variables, (jnp.asarray(crops(2, 1)[1:]),)


def gpt2_prefill():
    model, variables = _gpt2()
    ids, mask = texts.gpt2_batch(128)
    return (
        model.apply,
        variables,
        (jnp.asarray(ids[mask > 0][None, :128]), model.empty_cache(1, 256)),
    )


def gpt2_decoding():
    apply, variables, (ids, cache) = gpt2_prefill()
    return apply, variables, (ids[:, -1:], jax.jit(apply)(variables, ids[:, :-1], cache)[1])


TRANSFORMERS = {
    "DistilBERT, 128 tokens": functools.partial(distilbert, 1),
    "DistilBERT, 16 x 128 tokens": functools.partial(distilbert, 16),
    "ViT-B/16": vit,
    "DistilGPT2, prefill of 128 tokens": gpt2_prefill,
    "DistilGPT2, one more token": gpt2_decoding,
}
