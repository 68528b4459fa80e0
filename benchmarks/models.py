"""Models of other kinds than those in workloads.py, with odd sizes: `compare.py --workloads benchmarks/models.py`."""

import torch
import torch.nn.functional as F
from torch import nn

WORKLOADS = {}


def workload(build):
    WORKLOADS[build.__name__] = build
    return build


def conv_block(inputs, outputs, kernel=3, activation=nn.ReLU, **options):
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class FirstOutput(nn.Module):
    def __init__(self, architecture, config, **options):
        import transformers

        super().__init__()
        self.model = getattr(transformers, architecture)(getattr(transformers, config)(**options))

    def forward(self, x):
        return self.model(x)[0]


class UNet(nn.Module):
    def __init__(self, widths=(24, 48, 96, 192)):
        super().__init__()
        pairs = list(zip((3, *widths), widths, strict=False))
        self.down = nn.ModuleList(nn.Sequential(conv_block(a, b), conv_block(b, b)) for a, b in pairs)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in reversed(pairs[1:]))
        self.up = nn.ModuleList(nn.Sequential(conv_block(2 * a, a), conv_block(a, a)) for a, _ in reversed(pairs[1:]))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


class Recommender(nn.Module):
    def __init__(self, tables=12, width=32):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(20_000, width) for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, width), nn.ReLU())
        features = (tables + 1) ** 2 + width
        self.top = nn.Sequential(nn.Linear(features, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, dense, sparse):
        dense = self.bottom(dense)
        vectors = torch.stack([dense, *[table(sparse[:, n]) for n, table in enumerate(self.tables)]], 1)
        return self.top(torch.cat([dense, (vectors @ vectors.mT).flatten(1)], 1)).sigmoid()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LSTM(40, 96, bidirectional=True), nn.GRU(192, 128)

    def forward(self, x):
        return self.second(self.first(x)[0])[0]


@workload
def recurrent(batch):
    return Recurrent(), (torch.randn(300, 4 * batch, 40),)


@workload
def denoiser(batch):
    layers = [nn.Conv2d(4, 128, 3, padding=1)]
    for width in (128, 128, 3):
        layers += [nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, width, 3, padding=1)]
    return nn.Sequential(*layers), (torch.randn(batch, 4, 96, 96),)


@workload
def unet(batch):
    return UNet(), (torch.randn(batch, 3, 136, 168),)


@workload
def resnext(batch):
    layers = [conv_block(3, 128, 7, stride=4)]
    for width in (128, 256, 512):
        for _ in range(2):
            layers += [
                Residual(conv_block(width, width, 1), conv_block(width, width, groups=32), conv_block(width, width, 1))
            ]
        layers += [conv_block(width, 2 * width, 1, stride=2)]
    return nn.Sequential(*layers), (torch.randn(batch, 3, 176, 176),)


@workload
def dilated_conv1d(batch):
    blocks = [Residual(nn.Conv1d(96, 96, 5, padding=2 << n, dilation=1 << n), nn.Tanh()) for n in range(6)]
    return nn.Sequential(nn.Conv1d(40, 96, 3), *blocks, nn.Conv1d(96, 29, 1)), (torch.randn(batch, 40, 1001),)


@workload
def recommender(batch):
    return Recommender(), (torch.randn(100 * batch, 13), torch.randint(20_000, (100 * batch, 12)))


@workload
def policy(batch):
    layers = [nn.Linear(37, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 11), nn.Softmax(-1)]
    return nn.Sequential(*layers), (torch.randn(batch, 37),)


@workload
def convnext(batch):
    shape = {"hidden_sizes": [40, 80, 160, 320], "depths": [2, 2, 6, 2], "layer_scale_init_value": 0.5}
    return FirstOutput("ConvNextModel", "ConvNextConfig", **shape), (torch.randn(batch, 3, 192, 192),)


@workload
def efficientnet(batch):
    shape = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "initializer_range": 0.3}
    return FirstOutput("EfficientNetModel", "EfficientNetConfig", **shape), (torch.randn(batch, 3, 200, 200),)


@workload
def swin(batch):
    return FirstOutput("SwinModel", "SwinConfig", depths=[2, 2, 2, 1]), (torch.randn(batch, 3, 224, 224),)


@workload
def generator(batch):
    layers = [nn.ConvTranspose2d(100, 256, 4)]
    for width in (256, 128, 64):
        layers += [nn.BatchNorm2d(width), nn.ELU(), nn.ConvTranspose2d(width, width // 2, 4, 2, 1)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh()), (torch.randn(4 * batch, 100, 1, 1),)


@workload
def t5_encoder(batch):
    return FirstOutput("T5EncoderModel", "T5Config"), (torch.randint(1, 20_000, (batch, 77)),)


@workload
def qwen_short(batch):
    shape = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 4, "vocab_size": 20_011}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2}
    model = FirstOutput("Qwen2ForCausalLM", "Qwen2Config", use_cache=False, **shape, **heads)
    return model, (torch.randint(1, 20_000, (batch, 5)),)


@workload
def long_encoder(batch):
    shape = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 1000}
    model = FirstOutput("BertModel", "BertConfig", max_position_embeddings=2048, **shape)
    return model, (torch.randint(1, 20_000, (batch, 1499)),)
