"""One tiny configuration for the tests of fields, since each shader variant takes seconds to compile."""

import numpy as np

ADAM = {"otype": "Adam", "learning_rate": 1e-2, "epsilon": 1e-5}
TINY = {
    "encoding": {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 5, "base_resolution": 4},
    "network": {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 1, "activation": "Tanh"},
    "loss": {"otype": "L2"},
    "optimizer": ADAM,
}


def batch(count=37, seed=0):
    x = np.random.default_rng(seed).random((count, 2), np.float32)
    return x, np.sin(4 * x[:, [0, 1, 0]] + [0, 1, 2]).astype(np.float32)
