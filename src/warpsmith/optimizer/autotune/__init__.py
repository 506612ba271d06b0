"""The autotuner: Warpsmith's kernels as the optimizer's problems, whose winners become the user's tuning table.

A `TuningCase` calls one op at one shape. `discover` dry-runs each case to see which configs the op asks `jit.tuned`
for, and makes a problem of each kernel and tuning key. So a new kernel of a known op needs nothing here, and a new op
needs one class in `cases/`.
"""
