"""Warpsmith's own kernels as problems, whose winners become the user's tuning table.

An *exercise* calls one op at one shape. `survey` runs each with no arithmetic, to see which tiles the op asks
`jit.tuned` for, and makes a problem of each kernel and case. So a new kernel of a known op needs nothing here, and a
new op needs one class in `exercises/`.
"""
