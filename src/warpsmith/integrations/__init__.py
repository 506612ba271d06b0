"""Warpsmith's kernels inside other libraries. Each module imports its library; the package imports none."""
