"""Float64 NumPy references that share no code with the library."""

import itertools

import numpy as np
from scipy import special, stats
from sklearn import metrics

MEANS = [
    "sum_by_nonzero_weights",
    "mean_with_sample_weight",
    "sum_over_batch_size",
    "mean_per_example",
]
REDUCTIONS = [*MEANS, "sum", "none"]


def reduce(losses, weights, reduction):
    losses, weights = np.asarray(losses, float), np.asarray(weights, float)
    weights = weights.reshape(weights.shape + (1,) * (losses.ndim - weights.ndim))
    weights = np.broadcast_to(weights, losses.shape)
    weighted = np.where(weights == 0, 0, losses) * weights
    if reduction == "none":
        return weighted
    if reduction == "mean_per_example":
        rows = zip(weighted, weights, strict=True)
        means = [row.sum() / np.count_nonzero(w) for row, w in rows if np.any(w)]
        return np.mean(means) if means else 0.0
    denominator = {
        "sum": 1,
        "sum_by_nonzero_weights": np.count_nonzero(weights),
        "mean_with_sample_weight": weights.sum(),
        "sum_over_batch_size": losses.size,
    }[reduction]
    return weighted.sum() / denominator if denominator else 0.0


def gradient(function, x, step=1e-6):
    """Central differences of the summed output."""
    x, result = np.array(x, float), np.zeros(np.shape(x))
    for index in np.ndindex(x.shape):
        shift = np.zeros_like(x)
        shift[index] = step
        result[index] = np.sum(function(x + shift) - function(x - shift)) / (2 * step)
    return result


def huber(y, p, delta=1.0):
    return special.huber(delta, p - y)


def pinball(y, p, quantile):
    error = (y[..., None] if np.ndim(quantile) else y) - p
    return np.maximum(np.multiply(quantile, error), np.subtract(quantile, 1) * error)


def tweedie(y, p, power, log_input=False):
    p = np.exp(p) if log_input else p
    each = np.vectorize(lambda a, b: metrics.mean_tweedie_deviance([a], [b], power=power))
    return each(y, p)


def gaussian(y, p, log_variance=False):
    variance = np.exp(p[..., 1]) if log_variance else p[..., 1]
    return -stats.norm.logpdf(y, p[..., 0], np.sqrt(variance))


def cosine(y, p):
    return -(y * p).sum(-1) / np.linalg.norm(y, axis=-1) / np.linalg.norm(p, axis=-1)


def giou(y, p):
    def area(low, high):
        return np.clip(high - low, 0, None).prod(-1)

    both = area(np.maximum(y, p)[..., :2], np.minimum(y, p)[..., 2:])
    hull = area(np.minimum(y, p)[..., :2], np.maximum(y, p)[..., 2:])
    union = area(y[..., :2], y[..., 2:]) + area(p[..., :2], p[..., 2:]) - both
    return 2 - both / union - union / hull


def binary(y, p, from_logits=False, label_smoothing=0.0, pos_weight=1.0, gamma=0.0):
    p = special.expit(p) if from_logits else p
    y = y * (1 - label_smoothing) + label_smoothing / 2
    focus = (1 - y * p - (1 - y) * (1 - p)) ** gamma
    return focus * (-np.multiply(pos_weight, y) * np.log(p) - (1 - y) * np.log(1 - p))


def log_loss(y, p):
    return -y * np.log(p + 1e-7) - (1 - y) * np.log(1 - p + 1e-7)


def categorical(y, p, from_logits=False, label_smoothing=0.0, alpha=1.0, gamma=0.0):
    p = special.softmax(p, -1) if from_logits else p / p.sum(-1, keepdims=True)
    y = y * (1 - label_smoothing) + label_smoothing / y.shape[-1]
    return -(np.multiply(alpha, y) * (1 - p) ** gamma * np.log(p)).sum(-1)


def one_hot(y, p):
    return np.eye(p.shape[-1])[y.astype(int)]


def sparse(y, p, z_loss=0.0, **options):
    return categorical(one_hot(y, p), p, **options) + z_loss * special.logsumexp(p, -1) ** 2


def generalized(y, p, q):
    return (1 - (one_hot(y, p) * p).sum(-1) ** q) / q


def hinge(y, p):
    return np.maximum(1 - (2 * y - 1) * p, 0)


def categorical_hinge(y, p):
    return np.maximum(1 + ((1 - y) * p).max(-1) - (y * p).sum(-1), 0)


def contrastive(y, p, margin):
    return np.where(y == 1, p, np.maximum(margin - p, 0)) ** 2


def tversky(y, p, alpha=0.5, beta=0.5, weights=1.0, smooth=0.0, from_logits=False, axes=None):
    def total(x):
        return (weights * x).sum(tuple(range(1, x.ndim)) if axes is None else axes)

    p = special.expit(p) if from_logits else p
    hits = total(y * p) + smooth / 2
    everything = hits + alpha * total((1 - y) * p) + beta * total(y * (1 - p))
    return 1 - np.divide(hits, everything, out=np.ones_like(hits), where=everything != 0)


def sparse_tversky(y, p, from_logits=False, **options):
    p = special.softmax(p, -1) if from_logits else p
    return tversky(one_hot(y, p), p, axes=tuple(range(1, p.ndim - 1)), **options)


def listwise(y, p, mask=True):
    return -(y * np.where(mask, special.log_softmax(np.where(mask, p, -np.inf), -1), 0)).sum(-1)


def ctc(y, p):
    """Sums the probability of every path that spells the labels."""
    frames, classes = p.shape[1:]
    paths = np.array(list(itertools.product(range(classes), repeat=frames)))
    spelled = [[c for c, _ in itertools.groupby(path) if c] for path in paths.tolist()]
    chances = special.softmax(p, -1)[:, np.arange(frames), paths].prod(-1)
    matches = [[word == [c for c in labels if c] for word in spelled] for labels in y.tolist()]
    return -np.log((chances * matches).sum(-1))
