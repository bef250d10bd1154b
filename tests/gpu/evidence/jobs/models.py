"""The models whose steps are timed. Each holds its own data on its device, so a batch is only a list of indices."""

import torch
from torch import nn
from torch.nn import functional

from tests.gpu.evidence.part import REHEARSAL

SAMPLES = 256


def _convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        first, second = _convolution(inputs, width, 1), _convolution(width, width, 3, stride)
        self.body = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), _convolution(width, 4 * width, 1))
        self.skip = nn.Identity() if inputs == 4 * width else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


class ResNet(nn.Module):
    """ResNet-50, for its 53 BatchNorm layers."""

    micro_batch = 2 if REHEARSAL else 64

    def __init__(self):
        super().__init__()
        width, depths, pixels = (4, (1, 1), 16) if REHEARSAL else (64, (3, 4, 6, 3), 224)
        layers, channels = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
        for level, depth in enumerate(depths):
            for index in range(depth):
                layers.append(Bottleneck(channels, width << level, 2 if level and not index else 1))
                channels = 4 * width << level
        self.layers = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
        self.images, self.labels = torch.randn(SAMPLES, 3, pixels, pixels), torch.randint(1000, (SAMPLES,))

    def forward(self, indices):
        """Returns the loss, and its weight if it has one."""
        with torch.autocast(indices.device.type, torch.bfloat16):
            return functional.cross_entropy(self.layers(self.images[indices]), self.labels[indices]), None


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 16, bias=False), nn.Linear(16, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class DecoderBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Gpt(nn.Module):
    """GPT-2's smallest shape, with bfloat16 arithmetic. Each loss is weighted by a count of tokens on the device."""

    micro_batch = 2 if REHEARSAL else 8

    def __init__(self, depth=12, width=768):
        super().__init__()
        depth, width, words, length = (2, 64, 128, 8) if REHEARSAL else (depth, width, 50304, 1024)
        self.embedding, self.positions = nn.Embedding(words, width), nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(DecoderBlock(width) for _ in range(depth)), nn.LayerNorm(width))
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.tokens = torch.randint(words, (SAMPLES, length + 1))

    def forward(self, indices):
        tokens = self.tokens[indices]
        with torch.autocast(indices.device.type, torch.bfloat16):
            hidden = self.blocks(self.embedding(tokens[:, :-1]) + self.positions)
            logits, targets = functional.linear(hidden, self.embedding.weight), tokens[:, 1:].flatten()
            return functional.cross_entropy(logits.flatten(0, 1), targets), (targets >= 0).sum()


class Lora(Gpt):
    """Adapters in float32 on a frozen bfloat16 base of 32 layers."""

    def __init__(self):
        super().__init__(depth=32, width=1024)
        self.bfloat16().requires_grad_(False)
        for block in self.blocks[:-1]:
            block.qkv, block.out = Adapted(block.qkv), Adapted(block.out)


def build(name, device):
    torch.manual_seed(0)
    with device:
        model = {"resnet": ResNet, "gpt": Gpt, "lora": Lora}[name]()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, torch.optim.AdamW(trained, lr=1e-4, fused=True)
