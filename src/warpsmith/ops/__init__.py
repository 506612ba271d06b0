"""One folder an op: its checks, its plain reference, its launch plan and its kernels."""
