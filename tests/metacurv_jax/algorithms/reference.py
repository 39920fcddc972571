"""The methods as their papers define them, with explicit matrices and Python loops.

This module imports nothing from the library. Its network is an MLP with one hidden layer.
"""

import functools

import jax
import jax.numpy as jnp

ALL_LAYERS = ("Dense_0", "head")
PROJECTOR_LAYERS = ("projector_0", "projector_1")


def compute_features(params, x):
    return jax.nn.relu(x @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"][None])


def compute_logits(params, x):
    return compute_features(params, x) @ params["head"]["kernel"] + params["head"]["bias"][None]


def compute_cross_entropy(logits, labels):
    return -jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean()


def compute_loss(params, batch, forward=compute_logits):
    return compute_cross_entropy(forward(params, batch.inputs), batch.targets)


def compute_class_means(rows, ways):
    """Assumes that row i has the label i % ways."""
    return jnp.stack([rows[label::ways].mean(axis=0) for label in range(ways)])


def compute_update(method_name, rule_values, layer, leaf, gradient, rate):
    """Returns the amount that one inner step subtracts from `params[layer][leaf]`."""
    if layer in PROJECTOR_LAYERS:
        return rate * gradient
    if method_name == "layer_lr":
        return rule_values[layer] * gradient
    if method_name == "meta_sgd":
        return rule_values[layer][leaf] * gradient
    if method_name not in ("mc1", "mc2"):
        return rate * gradient
    if leaf == "bias":
        return rate * rule_values[layer][leaf] * gradient
    factors = rule_values[layer][leaf].by_role
    output_factor = factors["o"] if method_name == "mc2" else jnp.eye(gradient.shape[1])
    curvature = jnp.kron(factors["i"], output_factor)
    return rate * (curvature @ gradient.ravel()).reshape(gradient.shape)


def adapt_params(
    method_name,
    meta,
    task,
    steps,
    rate,
    *,
    layers=ALL_LAYERS,
    first_order=False,
    scale=1,
    forward=compute_logits,
):
    """Returns the parameters after `steps` inner steps, each of them multiplied by `scale`."""
    params = meta.params
    for _ in range(steps):
        grads = jax.grad(compute_loss)(params, task.support, forward)
        grads = jax.lax.stop_gradient(grads) if first_order else grads
        params = dict(params)
        for layer in layers:
            updates = {
                leaf: compute_update(method_name, meta.rule, layer, leaf, gradient, rate)
                for leaf, gradient in grads[layer].items()
            }
            params[layer] = {leaf: x - scale * updates[leaf] for leaf, x in params[layer].items()}
    return params


def compute_logit_distance(distance_name, target_logits, reference_logits):
    reference_logits = jax.lax.stop_gradient(reference_logits)
    p, q = jax.nn.softmax(reference_logits), jax.nn.softmax(target_logits)
    return {
        "kl": (p * jnp.log(p / q)).sum(1).mean(),
        "cross_entropy": -(p * jnp.log(q)).sum(1).mean(),
        "mse": ((target_logits - reference_logits) ** 2).mean(),
    }[distance_name]


def compute_shot_distance(distance_name, target_params, reference_params, task):
    if distance_name == "parameter_l2":
        reference_leaves = jax.tree.leaves(jax.lax.stop_gradient(reference_params))
        pairs = zip(jax.tree.leaves(target_params), reference_leaves, strict=True)
        difference = jnp.concatenate([(a - b).ravel() for a, b in pairs])
        return jnp.linalg.norm(difference) / difference.size**0.5
    return compute_logit_distance(
        distance_name,
        compute_logits(target_params, task.query.inputs),
        compute_logits(reference_params, task.query.inputs),
    )


def init_projector(seed, size):
    """Returns SHOT_p's two layers, whose weights and biases are uniform in ±1/√size."""
    layers = (2 * jax.random.uniform(jax.random.key(seed), (2, size + 1, size)) - 1) / size**0.5
    return {
        name: {"kernel": layer[:size], "bias": layer[size]}
        for name, layer in zip(PROJECTOR_LAYERS, layers, strict=True)
    }


def compute_projected_logits(params, x):
    first, second = (params[name] for name in PROJECTOR_LAYERS)
    hidden = jax.nn.relu(compute_logits(params, x) @ first["kernel"] + first["bias"][None])
    return hidden @ second["kernel"] + second["bias"][None]


class Leo:
    """LEO on one task, with one fine-tuning step and a dropout rate of 0.5.

    With a key it samples and drops out, and derives its keys in the same order as the library.
    """

    def __init__(self, meta, task, ways, key=None):
        self.kernels = {name: layer["kernel"] for name, layer in meta.params.items()}
        self.rates, self.task, self.ways = meta.rule, task, ways
        names = ("encode", "decode", "support", "final_decode", "tuning", "query")
        self.keys = {} if key is None else dict(zip(names, jax.random.split(key, 6), strict=True))

    def get_key(self, name, index=None):
        key = self.keys.get(name)
        return key if key is None or index is None else jax.random.fold_in(key, index)

    def encode(self):
        """Returns the initial codes, and the mean KL divergence of their Gaussians to N(0, 1)."""
        key = self.get_key("encode")
        dropout_key, noise_key = (None, None) if key is None else jax.random.split(key)
        encoded = apply_dropout(self.task.support.inputs, dropout_key) @ self.kernels["encoder"]

        def relate(a, b):
            hidden = jax.nn.relu(jnp.concatenate([a, b]) @ self.kernels["relation_0"])
            return jax.nn.relu(hidden @ self.kernels["relation_1"]) @ self.kernels["relation_2"]

        relations = jax.vmap(jax.vmap(relate, (None, 0)), (0, None))(encoded, encoded)
        moments = compute_class_means(relations, self.ways).mean(axis=1)
        mean, log_stddev = jnp.split(moments, 2, axis=1)
        kl_divergence = jnp.mean(mean**2 + jnp.exp(2 * log_stddev) - 1 - 2 * log_stddev) / 2
        return sample_gaussian(mean, jnp.exp(log_stddev), noise_key), kl_divergence

    def decode(self, codes, key):
        mean, log_ratio = jnp.split(codes @ self.kernels["decoder"], 2, axis=1)
        glorot_stddev = (2 / sum(mean.shape)) ** 0.5
        return sample_gaussian(mean, glorot_stddev * jnp.exp(log_ratio), key)

    def differentiate_support_loss(self, iterate, to_weights, key):
        """Returns the gradient of the summed loss for one of the copies of `iterate`.

        Each shot has its own copy, and the logits are the mean over the copies.
        """
        inputs, labels = self.task.support

        def compute_summed_loss(copies):
            logits = [apply_dropout(inputs, key) @ to_weights(copy).T for copy in copies]
            return len(labels) * compute_cross_entropy(sum(logits) / len(copies), labels)

        return jax.grad(compute_summed_loss)([iterate] * (len(labels) // self.ways))[0]

    def adapt_codes(self, codes, steps, scale=1):
        for index in range(1, steps + 1):
            decode = functools.partial(self.decode, key=self.get_key("decode", index))
            gradient = self.differentiate_support_loss(
                codes, decode, self.get_key("support", index)
            )
            codes -= scale * self.rates["codes"][None] * gradient
        return codes

    def predict(self, codes):
        weights = self.decode(codes, self.get_key("final_decode"))
        gradient = self.differentiate_support_loss(weights, lambda x: x, self.get_key("tuning", 0))
        weights -= self.rates["weights"][None] * gradient
        return apply_dropout(self.task.query.inputs, self.get_key("query")) @ weights.T

    def compute_squared_norm(self):
        return sum((kernel**2).sum() for kernel in self.kernels.values())

    def compute_orthogonality_penalty(self):
        gram = self.kernels["decoder"] @ self.kernels["decoder"].T
        norms = jnp.sqrt(jnp.diag(gram))
        return jnp.mean((gram / jnp.outer(norms, norms) - jnp.eye(len(gram))) ** 2)


def apply_dropout(x, key):
    return x if key is None else jnp.where(jax.random.bernoulli(key, 0.5, x.shape), 2 * x, 0)


def sample_gaussian(mean, stddev, key):
    return mean if key is None else mean + stddev * jax.random.normal(key, mean.shape)
