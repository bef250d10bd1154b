"""The bitwise soak's model: a float32 transformer with dropout, whose training magnifies any difference in rounding."""

import torch
from torch import nn

WORDS, WIDTH, LENGTH = 40, 16, 8


def data(samples):
    tokens = torch.randint(WORDS, (samples, LENGTH + 1), generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:], torch.arange(samples))


def build():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.1, batch_first=True)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), layer, nn.Linear(WIDTH, WORDS))
    model[2].weight = model[0].weight
    return model, torch.optim.AdamW(model.parameters(), lr=0.003)


def loss(predicted, wanted):
    return nn.functional.cross_entropy(predicted.flatten(0, 1), wanted.flatten())
