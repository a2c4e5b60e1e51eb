"""The pair half of an Evoformer block: seven LayerNorms over narrow rows, some of them strided."""

import torch
from torch import Tensor, nn

HEADS = 4


class TriangleUpdate(nn.Module):
    def __init__(self, width: int, contraction: str) -> None:
        super().__init__()
        self.contraction = contraction
        self.norm_in, self.norm_out = nn.LayerNorm(width), nn.LayerNorm(width)
        self.edges, self.edge_gates = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.gate, self.project = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, pair: Tensor) -> Tensor:
        pair = self.norm_in(pair)
        left, right = (self.edges(pair) * self.edge_gates(pair).sigmoid()).chunk(2, -1)
        triangles = torch.einsum(self.contraction, left, right)
        return self.gate(pair).sigmoid() * self.project(self.norm_out(triangles))


class TriangleAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.third_edge = nn.Linear(width, HEADS, bias=False)
        self.gate, self.project = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, pair: Tensor) -> Tensor:
        pair = self.norm(pair)
        query, key, value = self.qkv(pair).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        logits = query * query.shape[-1] ** -0.5 @ key.mT + self.third_edge(pair).permute(2, 0, 1)
        mixed = (logits.softmax(-1) @ value).transpose(1, 2).flatten(2)
        return self.project(self.gate(pair).sigmoid() * mixed)


class PairBlock(nn.Module):
    """Updates a [residues, residues, width] tensor."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.outgoing = TriangleUpdate(width, "ikc,jkc->ijc")
        self.incoming = TriangleUpdate(width, "kic,kjc->ijc")
        self.by_row, self.by_column = TriangleAttention(width), TriangleAttention(width)
        self.transition = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, pair: Tensor) -> Tensor:
        pair = pair + self.outgoing(pair)
        pair = pair + self.incoming(pair)
        pair = pair + self.by_row(pair)
        pair = pair + self.by_column(pair.transpose(0, 1)).transpose(0, 1)
        return pair + self.transition(pair)
