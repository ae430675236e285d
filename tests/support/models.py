"""Small torch models whose products have sizes that tell them apart, for `Launching`."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

ROWS, WIDTH, HIDDEN = 16, 32, 128
# Of one product of a block. The backward pass has two, for the input and for the weight.
PRODUCT_NS = ROWS * WIDTH * HIDDEN


class Block(nn.Module):
    def __init__(self, hidden=HIDDEN):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(WIDTH, hidden, bias=False), nn.Linear(hidden, WIDTH, bias=False)

    def forward(self, x):
        wide = self.fc1(x)
        return self.fc2(wide)


class Net(nn.Module):
    """With `reentrant` True or False, its blocks are checkpointed."""

    def __init__(self, hidden=(HIDDEN,) * 3, reentrant=None):
        super().__init__()
        self.layers, self.reentrant = nn.ModuleList(map(Block, hidden)), reentrant

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


def batch(rows=ROWS):
    return torch.ones(rows, WIDTH, requires_grad=True)
