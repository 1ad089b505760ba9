"""Tell which of 200 users are active, from 40 pilot symbols on 8 antennas."""

import sys

import unfold

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200

problem = unfold.Problem("activity")
net = unfold.train("exact_sbl", problem, joint_steps=steps)

batch = next(problem.batches("test", 1, 1))
power = net(batch.measurement.y[0]).abs().square().mean(0)  # y is (antennas, M)
print("Detected:", (power > 0.1).nonzero().flatten().tolist())
print("Active:  ", batch.x[0, 0].nonzero().flatten().tolist())
unfold.evaluate(net, methods=["mackay_sbl"], iterations=10, trials=2 * steps)  # also draws miss against false alarm
