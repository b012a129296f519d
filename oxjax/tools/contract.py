"""The contract of a mixer or a feed-forward part: the identities that training, packing and decoding rely on.

The layer runs alone, with random weights, on two packed sequences. An error is the largest difference as a share of the
largest expected value.
"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

import oxjax
from oxjax.config import plugins
from oxjax.config.fields import build
from oxjax.config.model import ModelConfig
from oxjax.errors import UserError, suggest
from oxjax.model.cache import Context, Cursor, KVCache
from oxjax.model.decoder import Model
from oxjax.model.registry import create
from oxjax.model.trained import TrainedModel

LENGTHS = [63, 1, 1, 62, 2, 21], [1, 64, 63, 22]  # Documents start on, before and after the edges of chunks.
PACKED = np.array([np.repeat(np.arange(1, len(lengths) + 1), lengths) for lengths in LENGTHS], np.int32)
PROBED = (0, 62, 63, 64, 65, 127, 128, 129)  # The positions whose gradients are followed back.
PIECES = (1, 75)  # The tokens in a call with a cache: decode and chunked prefill.
OUTPUT_TOLERANCE = {"float32": 2e-5, "bfloat16": 0.05}
GRADIENT_TOLERANCE = {"float32": 1e-4, "bfloat16": 0.1}


def check_contract(
    kind: str,
    settings: Mapping[str, Any] | None = None,
    *,
    hidden_size: int = 16,
    dtypes: Sequence[str] = ("float32", "bfloat16"),
) -> None:
    """Raises an `AssertionError` that names the first identity that the registered layer `kind` breaks.

    `settings` are fields of its config section. Small sizes make the check quick.
    """
    if not dtypes or not set(dtypes) <= OUTPUT_TOLERANCE.keys():
        raise UserError(f"dtypes={dtypes!r} must list float32, bfloat16 or both")
    contract = Contract(kind, settings or {}, hidden_size)
    contract.cache_starts_empty()
    for dtype in dtypes:
        contract.is_causal_within_documents(dtype)
        contract.packed_equals_separate(dtype)
        contract.decoding_equals_training(dtype)
        contract.padded_equals_unpadded(dtype)
    if "bfloat16" in dtypes:
        contract.bfloat16_is_close_to_float32()
    contract.exported_equals_trained()


class Contract:
    """Holds one layer's weights and compiled programs, which the checks share."""

    def __init__(self, kind: str, settings: Mapping[str, Any], hidden_size: int = 16) -> None:
        if (registration := plugins.find(kind)) is None:
            raise UserError(f"no layer is registered as {kind!r}: {suggest(kind, plugins.known())}")
        self.kind = kind
        self.is_mixer = registration.is_mixer
        block, prefix = (kind, "layers.0.mixer.") if self.is_mixer else (f"gqa+{kind}", "layers.0.mlp.")
        fields = {"vocab_size": 20, "hidden_size": hidden_size, "num_layers": 1, "pattern": [block], kind: settings}
        self.model = Model(build(ModelConfig, fields, "model."))
        self.layer = create(self.model.cfg, kind, parent=None)

        rng = np.random.default_rng(0)
        self.params: Any = {name: _random_weight(rng, w.shape) for name, w in self.model.weights.items()}
        own = {name.removeprefix(prefix): w for name, w in self.params.items() if name.startswith(prefix)}
        self._variables = {"params": unflatten_dict(own, sep=".")}
        self.x = np.random.default_rng(0).normal(size=(*PACKED.shape, hidden_size)).astype(np.float32)
        self._run = jax.jit(self._apply)
        self._input_gradient = jax.jit(self._pull_back)

    def _apply(self, variables: Any, x: Any, ids: Any, cursor: Cursor | None = None, cache: Any = None) -> Any:
        ctx = Context.of(ids, cursor)
        if not self.is_mixer:
            return self.layer.apply(variables, x, ctx), ctx.after, None
        y, ctx, cache = self.layer.apply(variables, x, ctx, cache)
        return y, ctx.after, cache

    def _pull_back(self, x: Any, ids: Any, dy: Any) -> Any:
        _, backward = jax.vjp(lambda x: self._run(self._variables, x, ids)[0], x)
        return backward(dy)[0]

    def output(self, x: np.ndarray, ids: np.ndarray = PACKED) -> np.ndarray:
        y = np.asarray(self._run(self._variables, x, ids)[0])
        self._require((y.shape, y.dtype) == (x.shape, x.dtype), "must return the shape and the dtype of its input")
        return y

    def output_in_pieces(self, x: np.ndarray, ids: np.ndarray, size: int) -> np.ndarray:
        """Feeds `size` tokens at a time through the cache."""
        cache = self.layer.init_cache(len(x), x.shape[1], x.dtype) if self.is_mixer else None
        cursor, outputs = Cursor.start(len(x)), []
        for t in range(0, x.shape[1], size):
            y, cursor, cache = self._run(self._variables, x[:, t : t + size], ids[:, t : t + size], cursor, cache)
            outputs.append(y)
        return np.concatenate(outputs, axis=1)

    def inputs_of(self, position: int, dtype: str) -> np.ndarray:
        """Returns whether the output at `position` depends on each input token, by its gradient."""
        dy = np.zeros(self.x.shape, dtype)
        dy[:, position] = 1
        return np.abs(self._input_gradient(self.x.astype(dtype), PACKED, dy)).max(-1) > 0

    def cache_starts_empty(self) -> None:
        """The inference engine selects sequences along the first axis, resets them to zero, and grows KV caches."""
        if not self.is_mixer:
            return
        shapes = []
        for capacity in (5, 7):
            cache = self.layer.init_cache(3, capacity, jnp.float32)
            leaves = jax.tree.leaves(cache, is_leaf=lambda x: isinstance(x, KVCache))
            states = [x for x in leaves if not isinstance(x, KVCache)]
            empty = all(x.shape[:1] == (3,) and not np.asarray(x).any() for x in states)
            self._require(empty, "must start its recurrent state as zeros whose first axis is the batch")
            shapes.append([x.shape for x in states])
        self._require(shapes[0] == shapes[1], "must keep whatever grows with the capacity in a KVCache")

    def is_causal_within_documents(self, dtype: str) -> None:
        self.output(self.x.astype(dtype))
        for t in PROBED:
            used = self.inputs_of(t, dtype)
            self._require(not used[:, t + 1 :].any(), f"is not causal: position {t} depends on a later token")
            others = PACKED[:, t : t + 1] != PACKED
            self._require(not used[others].any(), f"leaks across documents: position {t} depends on an earlier one")

    def packed_equals_separate(self, dtype: str) -> None:
        packed, dy = self.x.astype(dtype), np.cos(self.x).astype(dtype)
        y, dx = self.output(packed), self._input_gradient(packed, PACKED, dy)
        for document in range(1, PACKED.max() + 1):
            own = np.equal(PACKED, document)
            order = np.argsort(~own, axis=1, kind="stable")  # The document alone at the start, and padding after it.
            ids = np.take_along_axis(own, order, 1).astype(np.int32)
            x, cotangent = (np.take_along_axis(v * own[..., None], order[..., None], 1) for v in (packed, dy))
            what = "of a packed document differ from those of the document alone"
            self._compare(self.output(x, ids)[ids == 1], y[own], OUTPUT_TOLERANCE[dtype], f"outputs {what}")
            gradient = self._input_gradient(x, ids, cotangent)
            self._compare(gradient[ids == 1], dx[own], GRADIENT_TOLERANCE[dtype], f"gradients {what}")

    def decoding_equals_training(self, dtype: str) -> None:
        x = self.x.astype(dtype)
        for size in PIECES:
            what = f"outputs with a cache, in pieces of {size}, differ from those of the whole sequence"
            self._compare(self.output_in_pieces(x, PACKED, size), self.output(x), OUTPUT_TOLERANCE[dtype], what)

    def padded_equals_unpadded(self, dtype: str) -> None:
        rng = np.random.default_rng(1)
        want = self.output(self.x.astype(dtype))[:, :100].reshape(200, -1)
        tolerance, what = OUTPUT_TOLERANCE[dtype], "outputs change with padding (see ctx.real)"

        def padded(real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            x, ids = 9 * rng.normal(size=self.x.shape).astype(np.float32), np.zeros_like(PACKED)
            x[real] = self.x[:, :100].reshape(200, -1)
            ids[real] = PACKED[:, :100].ravel()
            return x.astype(dtype), ids

        at_the_ends = np.array([[0] * 50 + [1] * 100, [0] * 13 + [1] * 100 + [0] * 37], bool)
        self._compare(self.output(*padded(at_the_ends))[at_the_ends], want, tolerance, what)
        for real in (at_the_ends, rng.permuted(at_the_ends, axis=1)):  # With a cache, padding may stand anywhere.
            for size in PIECES:
                self._compare(self.output_in_pieces(*padded(real), size)[real], want, tolerance, what)

    def bfloat16_is_close_to_float32(self) -> None:
        what = "outputs in bfloat16 differ from those in float32"
        self._compare(self.output(self.x.astype("bfloat16")), self.output(self.x), OUTPUT_TOLERANCE["bfloat16"], what)

    def exported_equals_trained(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            trained = TrainedModel(self.model, self.params, None, PACKED.shape[1], True, 1)
            loaded = oxjax.load_model(oxjax.export(trained, Path(folder, "model")), dtype="float32")
            self._require(loaded.model == self.model, "has a config section that changes when it is exported")
            for name, weight in self.params.items():
                self._compare(loaded.params[name], weight, 0, f"weight {name} changes when it is exported")

    def _compare(self, got: Any, want: Any, tolerance: float, what: str) -> None:
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        error, size = np.abs(got - want).max(), np.abs(want).max()
        if got.shape != want.shape or not error <= tolerance * size:
            raise AssertionError(f"{self.kind}'s {what}: off by {error:.3g} in {size:.3g}, beyond {tolerance:g}")

    def _require(self, holds: object, complaint: str) -> None:
        if not holds:
            raise AssertionError(f"{self.kind} {complaint}")


def _random_weight(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draws a weight away from its initial value, so that a norm weight of 1 or a bias of 0 hides nothing."""
    values = rng.normal(0, shape[-1] ** -0.5, shape) if len(shape) > 1 else rng.normal(0.7, 0.3, shape)
    return np.asarray(values, np.float32)
