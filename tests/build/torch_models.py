"""PyTorch models for `trtpool export module:factory`."""

import torch
from torch import nn


def small():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attend = nn.Embedding(10, 8), nn.MultiheadAttention(8, 2)

    def forward(self, ids, unused=None, mask=None):
        x = self.embed(ids).transpose(0, 1)
        states = self.attend(x, x, x, key_padding_mask=~mask, need_weights=False)[0]
        return {"states": states.transpose(0, 1), "pooled": states.mean(0), "loss": None}


class FrozenBatch(nn.Module):
    def forward(self, x):
        return x.reshape(2, -1).softmax(1)


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


def encoder_layer():
    return nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
