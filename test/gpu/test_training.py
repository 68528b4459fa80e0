"""Backward graphs lower for CUDA, assemble, and give eager's gradients in the emulator."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aicomp
from aicomp.frontend.capture.backward import RULES
from aicomp.target import CudaTarget
from gpu.emulator.device import assemble, emulated


class Attending(nn.Embedding):
    def forward(self, x):
        tokens = F.layer_norm(super().forward((x[:, :2, 0] > 0).long()), [12])
        return F.scaled_dot_product_attention(*tokens.chunk(3, -1), is_causal=True)[:, 0, 0]


def convolving():
    first = [nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(
        *first, nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(8, 4)
    )


@pytest.mark.sampled(2)
@pytest.mark.parametrize("build", [convolving, lambda: Attending(2, 12)])
def test_gradients(build):
    model, x, found = build(), torch.randn(2, 3, 8, 8, requires_grad=True), []
    torch.compiler.reset()  # Graphs are shared among models, and these must not outlive the emulator.
    with torch.enable_grad(), emulated(CudaTarget("sm_90a")) as programs:
        for candidate in (aicomp.compile(copy.deepcopy(model), fallback=False), model):
            loss = F.cross_entropy(candidate(x), torch.arange(2))
            found.append(torch.autograd.grad(loss, [x, *candidate.parameters()], materialize_grads=True))
    torch.compiler.reset()
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert len(programs) >= 2
    for program in programs:
        assemble(program.code, "sm_90a")


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_rules_for_the_gradients_of_fused_attention(kind):
    operands = query, key, value = [torch.randn(2, 2, 3, 4, requires_grad=True) for _ in range(3)]
    with torch.enable_grad():
        result, totals = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*operands, is_causal=True)
    gradient, operator = (
        torch.randn_like(result),
        getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention_backward"),
    )
    totals = {"flash": totals, "efficient": F.pad(totals, (0, 29)), "cudnn": totals[..., None]}[kind]
    named = {"query": query, "key": key, "value": value, "out": result, "logsumexp": totals, "is_causal": True}
    named |= {"grad_out": gradient, "grad_out_": gradient, "grad_input_mask": [True, True, True, False]}
    arguments = [named.get(item.name) for item in operator.default._schema.arguments if not item.kwarg_only]
    torch.testing.assert_close(RULES[operator.default](*arguments)[:3], torch.autograd.grad(result, operands, gradient))
