import torch
from torch import nn


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(16, 32, bias=False), nn.Linear(32, 16, bias=False), 2.0

    def forward(self, x):
        return self.down(self.up(x).tanh()) * self.scale


class Net(nn.Module):
    """It counts its calls, so that it is no part as a whole."""

    def __init__(self):
        super().__init__()
        self.mlps, self.norm, self.calls = nn.ModuleList([Mlp(), Mlp()]), nn.RMSNorm(16), 0

    def forward(self, x):
        self.calls += not torch.compiler.is_compiling()
        for mlp in self.mlps:
            x = x + mlp(x)
        return self.norm(x)


def tokens(count):
    return torch.randn(count, 16)
