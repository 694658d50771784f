"""A dataset for the tests of forked workers, on the fake CUDA device and on a real one."""

import torch
from torch import nn
from torch.utils.data import Dataset


class Images(Dataset):
    """Reads its items in one of the ways that nbtime watches."""

    def __init__(self, way, width):
        self.way, self.width, self.transform = way, width, nn.Identity()
        self.data = torch.zeros(60_000, width)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if self.way == "numpy":
            return torch.from_numpy(self.data[index].numpy())
        return (self.transform if self.way == "held module" else nn.Identity())(
            torch.zeros(self.width)
        )
