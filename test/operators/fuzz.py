"""Compiles random programs, to find faults in how operators are fused, laid out and tiled together.

    python test/operators/fuzz.py 0 200 [--dynamic] [--target cpu:avx2]

Each seed gives one program, which is printed if it differs from eager or fails to compile.
"""

import argparse
import os
import random
import sys
import tempfile

import torch
import torch.nn.functional as F

import aicomp

SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32, 33, 48, 64, 70, 130]
MOST_ELEMENTS = 300_000
# {x} and {y} are earlier values, {a} and {b} axes of {x}, {n} and {m} small numbers, and {w:shape} a new weight.
STEPS = [
    *("{x}.tanh()", "{x}.relu()", "F.gelu({x})", "({x} * 0.5).sin()", "{x}.abs().add(1).log()", "{x} * 0.5 + 1"),
    *("{x} + {y}", "{x} * {y}.tanh()", "{x}.maximum({y})", "torch.where({x}.sin() > 2, {y}, {x})", "{x} - {y}.mean()"),
    *("{x}.double().sigmoid().float()", "{x} + torch.arange({x}.shape[-1]) % {n}", "{x}.tril({n} - 2)"),
    *("{x}.transpose({a}, {b})", "{x}.transpose({a}, {b}).contiguous()", "{x}.flip({a})", "{x}.unsqueeze({a})"),
    *("{x}.flatten({a})", "{x}.flatten(0, {a})", "{x}.unflatten({a}, ({n}, -1))", "{x}.unflatten({a}, (-1, {n}))"),
    *("{x}[..., {n}:]", "{x}[..., {m} - 1 :: {n}]", "{x}[:-{n}]", "{x}.select({a}, -1)", "{x}.chunk(2, {a})[-1]"),
    *(
        "{x}.unfold({a}, {n}, {m})",
        "{x}.roll({n}, {a})",
        "{x}.repeat_interleave({n}, {a})",
        "{x}.diagonal(0, {a}, {b})",
    ),
    *("torch.cat([{x}, {y}], {a})", "torch.cat([{x}.cos(), {x}], {a})", "torch.stack([{x}, {y}], {a})"),
    *("F.pad({x}, ({n}, {m}))", "F.pad({x}, (0, {n}, {m}, -1), value=2.0)", "F.pad({x}, ({n}, {m}), 'reflect')"),
    *(
        "{x}.mean({a})",
        "{x}.amax({a}, True)",
        "{x}.mean(({a}, {b}))",
        "{x} - {x}.mean({a}, True)",
        "{x}.logsumexp({a})",
    ),
    *(
        "{x}.softmax({a})",
        "F.layer_norm({x}, {x}.shape[{a}:], eps=0.1)",
        "{x}.cumsum({a}).mul(0.1)",
        "{x}.sort({a})[0]",
    ),
    "{x}.index_select({a}, torch.arange(3 * {n}) * 7 % {x}.shape[{a}])",
    "{x}.index_add({a}, torch.arange({x}.shape[{a}]) // {n}, {x})",
    "{x}.slice_scatter({x}[..., ::{n}].cos(), -1, step={n})",
    *("({x} @ {y}).mul(0.1)", "({x} @ {x}.mT).mul(0.02)", "({x}.mT @ {y}).mul(0.1)", "F.linear({x}, {w:size,last})"),
    *("F.linear({x}, {w:size,last}).relu()", "{x} * {w:last}", "{x} @ {w:last,size}"),
    *("F.conv2d({x}, {w:size,channels,3,3}, padding=1)", "F.conv2d({x}, {w:size,channels,1,1}, stride={m})"),
    *(
        "F.conv2d({x}, {w:channels,1,3,3}, None, {m}, 1, 1, {x}.shape[1])",
        "F.conv2d({x}, {w:size,channels,2,3}, None, {m})",
    ),
    *("F.conv1d({x}, {w:size,channels,3}, None, {m}, {n})", "F.conv_transpose2d({x}, {w:channels,size,2,3}, None, 2)"),
    *("F.max_pool2d({x}, 3, {m}, 1)", "F.avg_pool2d({x}, 2, ceil_mode=True)", "F.adaptive_avg_pool2d({x}, {n})"),
    *("F.interpolate({x}, scale_factor=2)", "F.interpolate({x}, scale_factor=1.5, mode='bilinear')"),
    "F.scaled_dot_product_attention({x}.tanh(), {y}.tanh(), {y}, is_causal={m} == 1)",
]


class Weight:
    """Formats as the name of a new weight, whose shape is the format's specification."""

    def __init__(self, scope, sizes):
        self.scope, self.sizes = scope, sizes

    def __format__(self, specification):
        shape = [self.sizes.get(word) or int(word) for word in specification.split(",")]
        name = f"w{len(self.scope)}"
        self.scope[name] = (weight := torch.randn(shape)) / (weight.numel() / shape[0]) ** 0.5
        return name


def program(seed):
    """Its source, its globals, and the shape of its two inputs."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    while torch.Size(shape := choose.choices(SIZES, k=choose.choice([2, 3, 4, 4]))).numel() > MOST_ELEMENTS // 4:
        pass
    scope, values, lines = {"torch": torch, "F": F}, {"v0": torch.randn(shape), "v1": torch.randn(shape)}, []
    length = choose.randint(3, 12)
    while len(lines) < length:
        x = choose.choice([*values][-2:] if choose.random() < 0.75 else [*values])
        sizes = {"size": choose.choice(SIZES), "last": values[x].shape[-1], "channels": values[x].shape[:2][-1]}
        names = {"x": x, "y": choose.choice([*values]), "w": Weight(scope, sizes)}
        axes = {name: choose.randrange(values[x].dim()) for name in "ab"}
        step = choose.choice(STEPS).format(**names, **axes, n=choose.randint(1, 4), m=choose.randint(1, 2))
        try:
            value = eval(step, scope, values)
        except (RuntimeError, IndexError, ValueError, NotImplementedError):
            continue
        if 0 < value.numel() <= MOST_ELEMENTS and 0 < value.dim() <= 5:
            lines.append(f"    v{len(values)} = {step}")
            values[f"v{len(values)}"] = value
    results = [name for name in [*values][2:-1] if choose.random() < 0.2] + [*values][-1:]
    return "\n".join(["def run(v0, v1):", *lines, f"    return {', '.join(results)},"]), scope, shape


def check(source, scope, shape, options):
    exec(source, scope)
    fast = aicomp.compile(scope["run"], fallback=False, target=options.target)
    for growth in (0, 2, 12) if options.dynamic else (0,):
        sizes = [size + growth * (size > 1 and axis in (0, 2)) for axis, size in enumerate(shape)]
        inputs = torch.randn(sizes), torch.randn(sizes)
        try:
            expected = scope["run"](*inputs)
        except (RuntimeError, IndexError):
            continue
        torch.testing.assert_close(fast(*inputs), expected, rtol=2e-3, atol=2e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--dynamic", action="store_true", help="also call each program with other sizes")
    parser.add_argument("--target")
    options, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ["AICOMP_CACHE_DIR"] = cache
        for seed in range(options.first, options.first + options.count):
            print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # In case the process dies.
            source, scope, shape = program(seed)
            try:
                check(source, scope, shape, options)
            except Exception as error:
                failures += 1
                notes = " ".join([*str(error).split(), *getattr(error, "__notes__", ())])
                print(f"# Seed {seed}, on {shape}: {type(error).__name__}: {notes}\n{source}\n", flush=True)
    sys.exit(f"{failures} of {options.count} programs failed" if failures else 0)


if __name__ == "__main__":
    main()
