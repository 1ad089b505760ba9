"""Train on your own examples: here 8x8 patches of smooth random fields, roughly sparse in the DCT."""

import sys

import numpy as np
import scipy.ndimage

import unfold

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200

rng = np.random.default_rng(0)
patches = np.stack(
    [scipy.ndimage.gaussian_filter(rng.normal(size=(8, 8)), rng.uniform(0.5, 3, 2)) for _ in range(3000)]
)

problem = unfold.Problem(signals=patches, signal_axis=0, m=24, dictionary="dct", snr_db=30)
net = unfold.train("vamp_sbl", problem, layers=6, neighbours=1, profile=True, steps=0, joint_steps=steps)
unfold.evaluate(net, problem, trials=600)  # on held-out patches, beside LMMSE fitted to the same examples
