"""Estimate a multipath channel from a quarter as many pilots as it has entries."""

import sys

import unfold

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200

problem = unfold.Problem("mmwave", shape=[8, 32], m=64)
settings = {"steps": 0, "joint_steps": steps, "batch_size": 16, "validation_size": 64, "earlier_weight": 0.1}
net = unfold.train("vamp_sbl", problem, neighbours=1, **settings)

y = next(problem.batches("test", 1, 1)).measurement.y[0, 0]
print("One channel estimate has the shape", tuple(net(y).shape))
unfold.evaluate(net, methods=["omp"], trials=200)
