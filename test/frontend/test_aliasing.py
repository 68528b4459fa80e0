"""Random programs of views, writes and calls to PyTorch."""

import os
import random

import pytest
import torch

PROGRAMS = int(os.environ.get("AICOMP_TEST_PROGRAMS", "12"))

# Each tensor is a matrix. {a} and {b} are earlier ones.
STATEMENTS = [
    *["{new} = {a}.t()", "{new} = {a}[1:]", "{new} = {a}[:, ::2]", "{new} = {a}[-1][None]", "{new} = {a}.detach()"],
    *["{new} = {a}.reshape(1, -1)", "{new} = {a}.diagonal()[:, None]", "{new} = {a}.contiguous()"],
    *["{new} = {a}.chunk(2, 1)[-1]", "{new} = {a}.unfold(1, 1, 1)[..., 0]", "{new} = {a}[:1].expand(2, -1)"],
    *["{new} = {a} + 1", "{new} = {a} * {b}.mean()", "{new} = {a}.clone()", "{new} = torch.zeros_like({a})"],
    *["{new} = {a} + torch.rand({a}.shape)", "{new} = torch.special.bessel_j0({a})"],
    *["{a}.add_(1)", "{a}.mul_({b}.mean())", "{a}.copy_({a}.flip(0))", "{a}[0] = {b}.amax()", "{a}.uniform_()"],
    *["{a}[{a} > 0] = 0.5", "{a}[:, :1] -= {b}[:1, :1].clone()"],
]
INPUTS = {
    "apart": lambda: (torch.randn(4, 4), torch.randn(4, 6)[:, 1:5]),
    "overlapping": lambda: ((x := torch.randn(5, 4))[:4], x[1:].t()),
}


def program(seed):
    """Statements that eager PyTorch rejects, such as a write to an expanded view, are left out."""
    generator, names, lines = random.Random(seed), ["x", "y"], []
    scope = {"torch": torch, **dict(zip(names, INPUTS["apart"](), strict=True))}
    while len(lines) < 12:
        new, template = f"v{len(lines)}", generator.choice(STATEMENTS)
        target = generator.choice(names)
        line = template.format(new=new, a=target, b=generator.choice(names))
        is_write, tensor = "{new}" not in template, scope[target]
        if (min(tensor.shape) == 1 and "[1:]" in line) or (is_write and 0 in tensor.stride()):
            continue
        exec(line, scope)
        lines.append(line)
        names += [] if is_write else [new]
    lines.append(f"return {', '.join(generator.sample(names, 2) + names[-2:])}")
    source = "\n    ".join(["def function(x, y):", *lines])
    print(source)
    exec(source, scope := {"torch": torch})
    return scope["function"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_program(agree, seed):
    agree(program(seed), INPUTS["apart" if seed % 3 else "overlapping"], fallback=True)
