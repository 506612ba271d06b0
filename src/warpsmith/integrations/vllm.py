"""The `vllm.general_plugins` entry. vLLM calls it in each of its processes, wherever Warpsmith is installed."""

import os

from warpsmith.errors import ArgumentError, WarpsmithError

SWITCH = "WARPSMITH_VLLM"
_RELEASE = "0.36"  # the layer relies on classes that vLLM changes from one release to the next


def register() -> None:
    """With WARPSMITH_VLLM=1, put Warpsmith's kernels in vLLM's MoE layers. Calling it again does no harm."""
    setting = os.environ.get(SWITCH, "")
    if setting in ("", "0"):
        return
    if setting != "1":
        raise ArgumentError(f"{SWITCH} is {setting!r}; it should be 1, or else 0 or unset")

    from vllm import __version__

    if not __version__.startswith(f"{_RELEASE}."):
        raise WarpsmithError(f"{SWITCH} is set and vLLM is {__version__}; it should be {_RELEASE}, or {SWITCH} unset")

    from warpsmith.integrations import vllm_layer

    vllm_layer.install()
