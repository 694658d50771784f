"""Training jobs for the tests of state."""

import torch
from torch import nn


class Job:
    def __init__(self, device, precision=None, compiled=None, **optimizer):
        torch.manual_seed(0)
        layers = nn.Linear(256, 4096), nn.Dropout(), nn.GELU(), nn.Linear(4096, 4096)
        self.model = nn.Sequential(*layers).to(device)
        self.call = torch.compile(self.model, mode=compiled) if compiled else self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **optimizer)
        scales = precision is torch.float16
        self.scaler = torch.amp.GradScaler(enabled=scales, growth_interval=2)
        self.precision, self.x = precision, torch.randn(32, 256, device=device)

    def step(self):
        self.optimizer.zero_grad()
        with torch.autocast("cuda", self.precision, enabled=self.precision is not None):
            loss = self.call(self.x).float().square().mean()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.item()

    def train(self, in_between):
        losses = [self.step() for _ in range(3)]
        notes = in_between(self.step)
        losses += [self.step() for _ in range(3)]
        return (losses, self.model.state_dict(), self.scaler.state_dict()), notes


JOBS = {
    "bfloat16": {"precision": torch.bfloat16},
    "scaler": {"precision": torch.float16},
    "fused": {"fused": True},
    "fused with a scaler": {"fused": True, "precision": torch.float16},
    "capturable": {"capturable": True},
    "compiled": {"compiled": "default"},
    "cuda graphs": {"compiled": "reduce-overhead"},
}
