"""HIT, the hierarchical interaction transformer of ConSlide (Huang et al., ICCV 2023)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedslide.common.bags import Stack
from fedslide.common.classifier import Architecture, Classifier, Output

HEADS = 2
DEPTH = 2
KERNEL = 4
REGIONS_AT_ONCE = 1024


class Layer(nn.Module):
    """Pre-norm attention and a GELU MLP of twice the width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        # A bias on keys changes no attention weight, and Adam would turn its rounding noise into steps.
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor, mask: Tensor | None = None, leading: int | None = None) -> Tensor:
        """Attend over `tokens [B, N, width]`, and compute only the first `leading` of the outputs."""
        normed = self.attention_norm(tokens)
        keys, values = self.key_value(normed).unflatten(-1, (2, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if leading is not None:
            tokens, normed = tokens[:, :leading], normed[:, :leading].contiguous()
        queries = self.query(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
        tokens = tokens.add(self.merge(attended.transpose(1, 2).flatten(2)))
        return tokens.add(self.mlp(tokens))


class PatchBranch(nn.Module):
    """Attends within each region, and sums its patches up once for each level of the region branch."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width
        self.side = math.isqrt(architecture.patches)
        self.kernel = min(KERNEL, self.side)
        self.embed = nn.Linear(architecture.features, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(DEPTH))
        # A convolution as a linear map of each window: the usual grid has one window, and so one matrix product.
        self.convolutions = nn.ModuleList(
            nn.Sequential(nn.Linear(self.kernel**2 * width, width), nn.LayerNorm(width)) for _ in range(DEPTH)
        )

    def forward(self, patches: Tensor) -> Tensor:
        """`[regions, k*k, D]` to `[regions, DEPTH, width]`."""
        tokens = self.embed(patches).relu()
        summaries = []
        for layer, convolution in zip(self.layers, self.convolutions, strict=True):
            tokens = layer(tokens)
            summaries.append(convolution(self._windows(tokens)).mean(1))
        return torch.stack(summaries, 1)

    def _windows(self, tokens: Tensor) -> Tensor:
        if self.side == self.kernel:
            return tokens.flatten(1)[:, None]
        windows: Tensor = (
            tokens.unflatten(1, (self.side, self.side)).unfold(1, self.kernel, 1).unfold(2, self.kernel, 1)
        )
        return windows.movedim(3, -1).flatten(3).flatten(1, 2)


class HIT(Classifier):
    def __init__(self, architecture: Architecture, classes: int) -> None:
        super().__init__(architecture, classes)
        width = architecture.width
        self.embed = nn.Linear(architecture.features, width)
        self.class_token = nn.Parameter(0.02 * torch.randn(width))
        self.layers = nn.ModuleList(Layer(width) for _ in range(DEPTH))
        self.norm = nn.LayerNorm(width)
        self.patch_branch = PatchBranch(architecture) if architecture.patches else None

    def forward(self, stack: Stack, described: int = 0) -> Output:
        """Classify each bag, and give the features of its first `described` regions.

        The last layer is computed only for the tokens asked for, which saves most of its cost.
        """
        tokens = torch.cat(
            [self.class_token.expand(len(stack.regions), 1, -1), self.embed(self.magnified(stack.regions)).relu()], 1
        )
        mask = None if stack.present is None else functional.pad(stack.present, (1, 0), value=True)[:, None, None]
        summaries = self._summarise_patches(stack)
        for level, layer in enumerate(self.layers):
            if summaries is not None:
                share = 0.5 if stack.with_patches is None else 0.5 * stack.with_patches[:, None, None]
                tokens = torch.cat([tokens[:, :1], tokens[:, 1:].lerp(summaries[:, :, level], share)], 1)
            tokens = layer(tokens, mask, 1 + described if level == DEPTH - 1 else None)
        tokens = self.norm(tokens)
        return self.output(tokens[:, 0], tokens[:, 1:])

    def _summarise_patches(self, stack: Stack) -> Tensor | None:
        if stack.patches is None or self.patch_branch is None:
            return None
        pieces = stack.patches.flatten(0, 1).split(REGIONS_AT_ONCE)
        return torch.unflatten(
            torch.cat([self.patch_branch(self.magnified(piece)) for piece in pieces]), 0, stack.patches.shape[:2]
        )
