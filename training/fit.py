"""Adam over shuffled batches, with the kernels that the drafter itself runs."""

import numpy as np
from numba import njit
from samples import SCALE

from cache_formats.support.jit import load_compiler
from lookup_cli.spec.auto import network
from lookup_cli.spec.auto.layout import WIDTH, Floats, Position, new_position
from lookup_cli.spec.auto.network import NUM_ROWS, SECOND_BIAS, TRAINED_ROWS

BATCH = 256
PEAK_RATE = 0.004
DECAY = 0.05

load_compiler()  # From then on, numba finds the kernels of `network`.


@njit(nogil=True)
def _gradient(
    weights: Floats, position: Position, samples: np.ndarray, chosen: np.ndarray, changes: Floats
) -> float:
    loss = 0.0
    for index in chosen:
        sample = samples[index]
        for column in range(len(position.shared)):
            position.shared[column] = sample["shared"][column] / SCALE
        for candidate in range(sample["size"]):
            position.tokens[candidate] = candidate
            for column in range(position.features.shape[1]):
                position.features[candidate, column] = sample["features"][candidate, column] / SCALE
        size, truth = np.int64(sample["size"]), np.int32(sample["truth"])
        network.predict(weights, position, size, np.int32(0))
        network.correct(weights, position, size, np.int32(0), truth, changes, (1.0, 0.0))
        prob = position.probs[truth] if truth >= 0 else 1 - position.probs[:size].sum()
        loss -= np.log(max(prob, 1e-6))
    return loss


def blank_weights() -> Floats:
    weights = np.random.default_rng(0).normal(0, 0.15, (TRAINED_ROWS, WIDTH)).astype(np.float32)
    weights[SECOND_BIAS] = 0.1
    return weights


def mean_loss(trained: Floats, samples: np.ndarray) -> float:
    weights, changes = np.zeros((2, NUM_ROWS, WIDTH), np.float32)
    weights[:TRAINED_ROWS] = trained
    return _gradient(weights, new_position(), samples, np.arange(len(samples)), changes) / len(
        samples
    )


def fit(samples: np.ndarray, usable: np.ndarray, epochs: int) -> Floats:
    """Train from blank weights on the samples with these indices."""
    rng, position = np.random.default_rng(0), new_position()
    weights, changes = np.zeros((2, NUM_ROWS, WIDTH), np.float32)
    trained, gradient = weights[:TRAINED_ROWS], changes[:TRAINED_ROWS]
    trained[:] = blank_weights()
    mean, square = np.zeros((2, *trained.shape), np.float32)
    order = np.concatenate([rng.permutation(usable) for _ in range(epochs)])
    batches = np.array_split(order, max(1, len(order) // BATCH))
    losses = []
    for step, batch in enumerate(batches, 1):
        gradient[:] = 0
        losses.append(_gradient(weights, position, samples, batch, changes) / len(batch))
        mean += 0.1 * (gradient - mean)
        square += 0.01 * (gradient * gradient - square)
        rate = PEAK_RATE * min(step / 100, 1 - step / len(batches))
        trained += rate * (mean / (np.sqrt(square) + 1e-2) - DECAY * trained)
    print(f"{len(usable):,} samples, loss {np.mean(losses[-len(losses) // 10 :]):.4f}", flush=True)
    return trained.copy()
