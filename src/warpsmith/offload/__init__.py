"""Experts that lie in pinned host memory because they do not all fit on the GPU.

An expert's weights are one contiguous *blob*. An `ExpertPool` owns the blobs and swaps them between the device and the
host, as a `PlacementPolicy` decides. Each layer's `ExpertTable` tells its kernels where the blobs are, and the
`ExpertPrefetcher` copies the offloaded ones to the device ahead of a prefill.
"""

from warpsmith.offload.policy import PlacementPolicy
from warpsmith.offload.pool import ExpertPool, host_slabs
from warpsmith.offload.prefetcher import ExpertPrefetcher
from warpsmith.offload.table import ExpertTable, blob_bytes

__all__ = ["ExpertPool", "ExpertPrefetcher", "ExpertTable", "PlacementPolicy", "blob_bytes", "host_slabs"]
