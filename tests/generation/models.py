"""Small models with random weights, over plain bytes."""

import functools

from oxjax.config.fields import build
from oxjax.config.model import ModelConfig
from oxjax.inference.engine import Engine
from oxjax.model.decoder import Model
from oxjax.model.trained import TrainedModel
from oxjax.tokenizer import Tokenizer
from tests.helpers import random_params, tiny
from tests.layers.test_mixer_contract import CASES

EOS = 256


@functools.cache
def hybrid():
    """Mamba-2, latent attention and experts. The embedding has rows that no token uses."""
    return with_weights(tiny(vocab_size=320, tie_embeddings=False).model)


def of_mixer(case, dtype="float32"):
    kind = case.partition("-")[0]
    settings = {"vocab_size": 257, "hidden_size": 16, "num_layers": 1, "pattern": [kind], kind: CASES[case]}
    return with_weights(build(ModelConfig, settings | {"tie_embeddings": False}), dtype)


def with_weights(cfg, dtype="float32"):
    model = Model(cfg, dtype)
    return TrainedModel(model, random_params(model.weights), Tokenizer.load("bytes"), 32, True, 0, context=512)


def finish(engine: Engine, *arrivals):
    """Adds a request before each step, or nothing for None. Returns each one's updates."""
    pending, updates = list(arrivals), {request: [] for request in arrivals if request}
    while pending or engine.waiting or engine.running:
        if pending and (request := pending.pop(0)):
            engine.add(request)
        for request, update in engine.step():
            updates[request].append(update)
    return list(updates.values())
