"""A solution's GPU work without its host code, so that a trusted process can time it.

The solution's process captures one call as a CUDA graph, and exports its kernels, their arguments and the memory that
those point to (recorder.py). The trusted process launches the same kernels on copies of that memory (player.py). It
believes nothing in a recording: one that leaves work out gives wrong outputs, and every replay is checked.
"""
