"""What quantising costs in accuracy on two pretrained models, which it downloads, and what ResNet-50 gains.

python benchmarks/quantisation.py language [--text FILE]
python benchmarks/quantisation.py vision [--images FOLDER]      # Needs pillow, and scikit-image for its photographs.
"""

import argparse
import importlib.util
import random
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from measure import median_seconds

import aicomp

LANGUAGE_MODEL, TOKENS, WINDOW = "HuggingFaceTB/SmolLM2-135M-Instruct", 4096, 1024
CHAPTERS = ("objects", "naming", "exceptions", "types")  # Of Python's reference manual: those that are mostly prose.
SETTINGS = {
    "int8": {"weights": "int8"},
    "int4": {"weights": "int4"},
    "int4-16": {"weights": "int4", "group_size": 16},
    "int4-64": {"weights": "int4", "group_size": 64},
    "int4-channel": {"weights": "int4", "group_size": "channel"},
    "activations": {"activations": "int8"},
}
VISION_MODEL, CALIBRATION_CROPS, CROPS = "microsoft/resnet-50", 32, 200
PHOTOGRAPHS = "astronaut.png camera.png chelsea.png coins.png coffee.png brick.png motorcycle_left.png rocket.jpg"


def language(text, names):
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32).eval()
    text = text.read_text(encoding="utf-8-sig") if text else " ".join(topics[name] for name in CHAPTERS)
    tokens = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(" ".join(text.split())).input_ids
    if len(tokens) < TOKENS:
        raise SystemExit(f"the text has {len(tokens)} tokens, and {TOKENS} are needed")
    windows = torch.tensor(tokens[:TOKENS]).view(-1, 1, WINDOW)

    def score(run):
        losses, choices = [], []
        for window in windows:
            logits = run(window, use_cache=False).logits[0, :-1]
            losses.append(torch.nn.functional.cross_entropy(logits, window[0, 1:]))
            choices.append(logits.argmax(1))
        return float(torch.stack(losses).mean().exp()), torch.cat(choices)

    reference, expected = score(model)
    print(f"float32 in eager: perplexity {reference:.3f}")
    for name in names:
        perplexity, choices = score(aicomp.compile(model, fallback=False, **SETTINGS[name]))
        same = (choices == expected).float().mean()
        print(
            f"{name}: {perplexity:.3f} ({perplexity / reference - 1:+.1%}), {same:.1%} the same next token", flush=True
        )


def crops(paths, count):
    """Random squares of the images, as the model takes them."""
    from PIL import Image

    images, rng = [Image.open(path).convert("RGB") for path in paths], random.Random(0)
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    for number in range(count):
        image = images[number % len(images)]
        side = int(min(image.size) * rng.uniform(0.6, 1))
        left, top = (rng.randint(0, size - side) for size in image.size)
        pixels = torch.tensor(np.array(image.resize((224, 224), box=(left, top, left + side, top + side))))
        yield ((pixels / 255 - mean) / deviation).permute(2, 0, 1).contiguous()[None]


def vision(folder):
    model = transformers.AutoModelForImageClassification.from_pretrained(VISION_MODEL).eval()
    if folder:
        paths = sorted(folder.iterdir())
    else:
        data = Path(importlib.util.find_spec("skimage").origin).with_name("data")
        paths = [data / name for name in PHOTOGRAPHS.split()]
    samples, images = list(crops(paths[1::2], CALIBRATION_CROPS)), list(crops(paths[::2], CROPS))
    settings = {
        "float32": {},
        "weights": {"weights": "int8"},
        "dynamic": {"activations": "int8"},
        "calibrated": {"activations": "int8", "calibration": samples},
    }
    compiled = {name: aicomp.compile(model, fallback=False, **options) for name, options in settings.items()}
    logits = {name: torch.cat([fast(image).logits for image in images]) for name, fast in compiled.items()}
    seconds = {name: median_seconds(lambda fast=fast: fast(images[0]), 1) for name, fast in compiled.items()}
    expected = logits["float32"]
    for name, found in logits.items():
        is_class = found.topk(5).indices == expected.argmax(1, keepdim=True)
        print(
            f"{name}: {seconds[name] * 1e3:.2f} ms ({seconds['float32'] / seconds[name]:.2f}x); its class is first "
            f"in {is_class[:, 0].float().mean():.1%} and among five in {is_class.any(1).float().mean():.1%}; "
            f"logits differ by {(found - expected).norm() / expected.norm():.1%}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=("language", "vision"))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="for language")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--images", type=Path, help="every second one is for calibration, and the others are compared")
    arguments = parser.parse_args()
    with torch.no_grad():
        language(arguments.text, arguments.settings) if arguments.model == "language" else vision(arguments.images)
