"""Meta-trains a small transformer on custom tasks, each of which has an unknown trigger token."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import metacurv_jax as mc

VOCABULARY_SIZE, SEQUENCE_LENGTH, WIDTH = 8, 4, 16


def sample_task(key: jax.Array) -> mc.Task:
    """Returns 24 support and 24 query sequences, labeled 1 if they contain the task's trigger."""
    trigger_key, token_key = jax.random.split(key)
    trigger = jax.random.randint(trigger_key, (), 0, VOCABULARY_SIZE)
    tokens = jax.random.randint(token_key, (2, 24, SEQUENCE_LENGTH), 0, VOCABULARY_SIZE)
    labels = jnp.any(tokens == trigger, axis=-1).astype(int)
    return mc.Task(mc.Batch(tokens[0], labels[0]), mc.Batch(tokens[1], labels[1]))


class Transformer(nn.Module):
    """A sequence classifier with one transformer block."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Maps `tokens` of shape (batch, length) to logits of shape (batch, 2)."""
        x = nn.Embed(VOCABULARY_SIZE, WIDTH)(tokens)
        x += nn.MultiHeadAttention(num_heads=2)(nn.LayerNorm()(x))
        x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(2)(x.mean(axis=1))


key, test_key = jax.random.split(jax.random.key(0))
learner = mc.build(Transformer(), mc.cross_entropy, mc.method("mc2", rate=0.3), optax.adam(3e-3))
evaluate = mc.evaluator(learner.evaluate, sample_task, episodes=200)
state = jax.jit(learner.init)(key, sample_task(key))
initial_accuracy = evaluate(state.meta, test_key)["accuracy"].mean()
state, _ = mc.trainer(learner, sample_task, tasks=8)(state, key, 500)
final_accuracy = evaluate(state.meta, test_key)["accuracy"].mean()
print(
    f"Accuracy after one inner step: {initial_accuracy:.1%} before meta-training, "
    f"{final_accuracy:.1%} after."
)
assert final_accuracy > initial_accuracy + 0.2
