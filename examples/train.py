"""Fits a line by gradient descent, saves a checkpoint when it is told to stop, and goes on from there in its next run.

usage: instar submit --preemptible --cpus 1 -- python train.py [STEPS]
"""

import os
import signal
import sys
import time

import numpy as np

steps = int(sys.argv[1]) if sys.argv[1:] else 2000
checkpoint = f"checkpoint-{os.environ.get('INSTAR_JOB_ID', 'local')}.npz"
stopped = []
signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))

inputs = np.random.default_rng(0).normal(size=(256, 3))
targets = inputs @ [1.0, -2.0, 3.0]
step, weights = 0, np.zeros(3)
if os.path.exists(checkpoint):
    with np.load(checkpoint) as saved:
        step, weights = int(saved["step"]), saved["weights"]
print(f"starting at step {step}", flush=True)

while step < steps and not stopped:
    weights -= 0.01 * inputs.T @ (inputs @ weights - targets) / len(inputs)
    step += 1
    if step % 100 == 0:
        print(f"step {step}", flush=True)
    time.sleep(0.001)  # As if it were a real model.

if stopped:
    np.savez(f"new-{checkpoint}", step=step, weights=weights)
    os.replace(f"new-{checkpoint}", checkpoint)  # So that SIGKILL cannot leave half of one.
    print(f"saved at step {step}")
    sys.exit(128 + signal.SIGTERM)
print("weights", *weights.round(9))
