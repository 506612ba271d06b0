"""From a PyTorch model to problems, and from their winners back to the model. docs/guide/your-model.md is the manual.

A *part* is a call of a submodule that is a small, pure function of its tensor arguments and its weights. `capture` and
`apply` both find the parts by running the model, so a winner is matched to a part by what the part computes.
"""

INPUTS_FILE = "inputs.pt"  # the example inputs, beside the plan and in its results
