"""Fine-tune a small MoE model through Warpsmith's layer and through transformers' own, and compare the loss curves.

    python examples/fine_tune.py                                              # a tiny random Qwen3-MoE, in seconds
    python examples/fine_tune.py ibm-granite/granite-3.1-1b-a400m-instruct    # on a GPU

Both runs start from the same weights and learn this project's documentation. The weights and the optimizer are FP32,
and each step computes on a BF16 copy.
"""

import argparse
import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

from warpsmith.integrations.transformers import register

TINY = Qwen3MoeConfig(
    vocab_size=256,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
)


def start(name: str | None) -> tuple[torch.nn.Module, torch.Tensor]:
    """The model, and the text as its tokens."""
    text = "\n".join(page.read_text() for page in sorted((Path(__file__).parents[1] / "docs").rglob("*.md")))
    if name is None:
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(TINY), torch.tensor(list(text.encode()))
    tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), torch.tensor(tokens)


def losses(model: torch.nn.Module, experts: str, batches: torch.Tensor, rate: float) -> list[float]:
    master = copy.deepcopy(model).to(batches.device)
    working = copy.deepcopy(master).bfloat16()
    working.set_experts_implementation(experts)
    optimizer, curve = torch.optim.AdamW(master.parameters(), lr=rate), []
    for batch in batches:
        loss = working(batch, labels=batch, use_cache=False).loss
        gradients = torch.autograd.grad(loss, list(working.parameters()))
        for parameter, gradient in zip(master.parameters(), gradients, strict=True):
            parameter.grad = gradient.float()
        optimizer.step()
        working.load_state_dict(master.state_dict())
        curve.append(loss.item())
    return curve


def main(arguments: list[str] | None = None) -> tuple[list[float], list[float]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a hub id or a folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)

    register()
    model, tokens = start(options.model)
    windows = tokens.unfold(0, options.length, 1)
    chosen = torch.randint(len(windows), (options.steps, options.batch), generator=torch.Generator().manual_seed(0))
    batches, rate = windows[chosen].to(options.device), 2e-5 if options.model else 3e-3
    ours, stock = (losses(model, experts, batches, rate) for experts in ("warpsmith", "grouped_mm"))
    print("step  warpsmith  grouped_mm")
    for step, pair in enumerate(zip(ours, stock, strict=True), 1):
        print("{:4}  {:9.4f}  {:10.4f}".format(step, *pair))
    return ours, stock


if __name__ == "__main__":
    main()
