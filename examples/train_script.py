"""Train a WideResNet on the labels of an open-set split of MNIST, and score its pool."""

import jax
import jax.numpy as jnp
import optax

from jaxossl import augment, data, models, scores

protocol = data.Protocol(dataset="mnist", known_classes=6, labels_per_class=10, mismatch=0.3)
split = data.protocol_split(protocol, seed=0).arrays()  # data="mnist.npz" takes your own copy
net = models.Network(models.WideResNet(depth=10, width=1), heads=(("logits", models.Linear(6)),))
variables, optimizer = net.init(jax.random.key(0), jnp.float32(split.labeled)), optax.adamw(3e-3)
params, stats = variables["params"], {"batch_stats": variables["batch_stats"]}


@jax.jit
def step(params, stats, opt_state, key, images, labels):
    def loss(params):
        x = augment.weak(key, images / 255, mirror=False)
        out, moved = net.apply({"params": params, **stats}, x, train=True, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(out["logits"], labels).mean(), moved

    gradients, stats = jax.grad(loss, has_aux=True)(params)
    updates, opt_state = optimizer.update(gradients, opt_state, params)
    return optax.apply_updates(params, updates), stats, opt_state


opt_state = optimizer.init(params)
for key in jax.random.split(jax.random.key(1), 300):
    params, stats, opt_state = step(params, stats, opt_state, key, split.labeled, split.labels)

logits = jax.jit(lambda x: net.apply({"params": params, **stats}, x)["logits"])
images, unknown = jnp.asarray(split.pool[:500]) / 255, split.pool_labels[:500] < 0
views = scores.fixed_views(augment.weak, images, 4, mirror=False)
variance = scores.confidence_variance(logits, images, views)  # higher is more likely unknown
margin = scores.mean_margin(logits, views)  # lower is more likely unknown
print(f"variance: known {variance[~unknown].mean():.3f}, unknown {variance[unknown].mean():.3f}")
print(f"margin: known {margin[~unknown].mean():.3f}, unknown {margin[unknown].mean():.3f}")
