"""A small classifier for `aicomp build`. Run this file for the scores that main.c should print."""

import torch
from torch import nn


def classifier() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    features = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.GELU()
    model = nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))
    return model.eval(), (torch.zeros(1, 3, 32, 32),)


if __name__ == "__main__":
    images = torch.arange(3 * 3 * 32 * 32).remainder(3001).div(300).reshape(3, 3, 32, 32)
    for scores in classifier()[0](images).tolist():
        print(*(f"{score:.5f}" for score in scores))
