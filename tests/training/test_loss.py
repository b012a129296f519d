import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oxjax.config.schema import LossConfig
from oxjax.model.loss import cross_entropy
from tests.helpers import assert_close


@pytest.mark.parametrize("chunk", [1, 7, None])
def test_equals_optax_for_any_chunk(chunk):
    rng = np.random.default_rng(0)
    hidden, head = np.float32(rng.normal(size=(3, 11, 8))), np.float32(rng.normal(size=(50, 8)))
    targets, weights = rng.integers(50, size=(3, 11, 1)), np.float32(rng.random((3, 11, 1)) < 0.7)

    def plain(hidden, head):
        z = hidden @ head.T
        entropy = optax.softmax_cross_entropy_with_integer_labels(z, targets[..., 0])
        return 3 * (weights[..., 0] * (entropy + 0.1 * jax.nn.logsumexp(z, -1) ** 2)).sum(), (
            weights[..., 0] * entropy
        ).sum()

    def chunked(hidden, head):
        loss, entropy = cross_entropy(hidden, head, targets, weights, LossConfig(z_loss=0.1, chunk_tokens=chunk))
        return 3 * loss, entropy

    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1), has_aux=True))(hidden, head) for f in (chunked, plain)), 1e-5)


def test_evaluation_does_not_round_the_logits():
    hidden, head = np.full((1, 1, 2), 1, jnp.bfloat16), np.float32([[256, 0], [256, 1]])  # bfloat16 has no 257.
    entropy = cross_entropy(hidden, head, np.zeros((1, 1, 1), int), np.ones((1, 1, 1), np.float32), LossConfig())[1]
    assert_close(entropy, np.log1p(np.e), 1e-4)


def test_a_large_vocabulary_never_holds_all_logits():
    positions, vocab = 8192, 128_000
    shapes = [((8, 1024, 16), "float32"), ((vocab, 16), "float32"), ((8, 1024, 1), "int32"), ((8, 1024, 1), "float32")]
    grad = jax.jit(jax.grad(lambda *x: cross_entropy(*x, LossConfig())[0], (0, 1)))
    memory = grad.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * positions * vocab / 8
