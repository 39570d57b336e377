"""HIT, the hierarchical interaction transformer of ConSlide (Huang et al., ICCV 2023)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedslide.common.bags import Stack, parts_of
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.networks.classifier import PLAIN, Architecture, Classifier, Output, Pass
from fedslide.common.networks.losses import cross_scale_loss

HEADS = 2
DEPTH = 2
KERNEL = 4
LEAST_TRACED = 4
# A processor is fastest on what fits its cache, and a GPU on much at once.
PATCHES_AT_ONCE_ON_CPU, PATCHES_AT_ONCE_ON_GPU = 1024, 1 << 17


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

    def forward(
        self, tokens: Tensor, mask: Tensor | None = None, leading: int | None = None, emphasis: Tensor | None = None
    ) -> Tensor:
        """Attend over `tokens [B, N, width]`, and compute only the first `leading` of the outputs."""
        normed = self.attention_norm(tokens)
        emphasis = None if emphasis is None else functional.pad(emphasis, (1, 0), value=1)
        asking = normed if leading is None else normed[:, :leading].contiguous()
        queries = self.query(asking).unflatten(-1, (HEADS, -1))
        are_few = 3 * asking.shape[1] <= min(normed.shape[1:])
        attended = (self._for_few if are_few else self._for_many)(queries, normed, mask, emphasis)
        tokens = (tokens if leading is None else tokens[:, :leading]).add(self.merge(attended.flatten(2)))
        return tokens.add(self.mlp(tokens))

    def _for_many(self, queries: Tensor, normed: Tensor, mask: Tensor | None, emphasis: Tensor | None) -> Tensor:
        keys, values = self.key_value(normed).unflatten(-1, (2, HEADS, -1)).permute(2, 0, 3, 1, 4)
        values = values if emphasis is None else values * emphasis[:, None, :, None]
        return _attend(queries.transpose(1, 2), keys, values, mask).transpose(1, 2)

    def _for_few(self, queries: Tensor, normed: Tensor, mask: Tensor | None, emphasis: Tensor | None) -> Tensor:
        """The same, with the maps to keys and values applied once for each query, and not once for each token."""
        bags, asked, _, size = queries.shape
        to_keys, to_values = self.key_value.weight.view(2, HEADS, size, -1)
        sought = queries.flatten(0, 1).transpose(0, 1) @ to_keys
        scores = sought.transpose(0, 1).reshape(bags, asked * HEADS, -1) @ normed.mT * size**-0.5
        shares = (scores if mask is None else scores.where(mask[:, 0], -torch.inf)).softmax(-1)
        found = (shares if emphasis is None else shares * emphasis[:, None]) @ normed
        attended = torch.bmm(found.view(bags * asked, HEADS, -1).transpose(0, 1), to_values.mT)
        return attended.transpose(0, 1).reshape_as(queries)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """In a long bag the class token still sees every region, and a region sees an even sample of the slide."""
    parts = parts_of(queries.shape[2] - 1)
    if parts == 1 or mask is not None:
        return functional.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
    attended = torch.empty_like(queries)
    attended[:, :, :1] = functional.scaled_dot_product_attention(queries[:, :, :1], keys, values)
    for first in range(1, parts + 1):
        seen_keys, seen_values = (
            torch.cat([every[:, :, :1], every[:, :, first::parts]], 2) for every in (keys, values)
        )
        attended[:, :, first::parts] = functional.scaled_dot_product_attention(
            queries[:, :, first::parts], seen_keys, seen_values
        )
    return attended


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
        # On the meta device, where a model is checked, these two operations would import seconds of PyTorch.
        self.class_token = nn.Parameter(0.02 * torch.randn(width, device="cpu"))
        self.layers = nn.ModuleList(Layer(width) for _ in range(DEPTH))
        self.norm = nn.LayerNorm(width)
        self.patch_branch = PatchBranch(architecture) if architecture.patches else None

    @classmethod
    def sizes(cls, spec: FeatureSpec, width: int | None) -> tuple[int, int]:
        return super().sizes(spec, width)[0], spec.patches

    def last_norm(self) -> nn.LayerNorm:
        return self.norm

    def forward(self, stack: Stack, wanted: Pass = PLAIN) -> Output:
        """The last layer is computed only for the tokens asked for, which saves most of its cost."""
        embedded = self.embed(self.magnified(stack.regions)).relu()
        tokens = torch.cat([self.class_token.expand(len(embedded), 1, -1), embedded], 1)
        mask = None if stack.present is None else functional.pad(stack.present, (1, 0), value=True)[:, None, None]
        summaries = mismatch = None
        if stack.patches is not None and self.patch_branch is not None:
            summaries = self._traced(self.patch_branch, stack.patches, wanted.traced_share).to(tokens.dtype)
            if wanted.asynchronous:
                mismatch = cross_scale_loss(summaries, embedded)
                mismatch = mismatch if stack.with_patches is None else mismatch * stack.with_patches
                summaries = summaries.detach()
        for level, layer in enumerate(self.layers):
            if summaries is not None:
                share = 0.5 if stack.with_patches is None else 0.5 * stack.with_patches[:, None, None]
                tokens = torch.cat([tokens[:, :1], tokens[:, 1:].lerp(summaries[:, :, level], share)], 1)
            tokens = layer(tokens, mask, 1 + wanted.described if level == DEPTH - 1 else None, wanted.emphasis)
        tokens = self.norm(tokens)
        return self.output(tokens[:, 0], tokens[:, 1:], mismatch)

    def _traced(self, branch: PatchBranch, patches: Tensor, share: float) -> Tensor:
        """All regions' summaries, of which only the first have gradients.

        Regions come in random order, so scaling those up gives the true gradient on average, and the backward pass
        is two thirds of a step's work.
        """
        regions = patches.shape[1]
        traced = max(LEAST_TRACED, math.ceil(share * regions))
        if traced >= regions:
            return self._summaries(branch, patches)
        first = self._summaries(branch, patches[:, :traced])
        with torch.no_grad():
            rest = self._summaries(branch, patches[:, traced:])
        return torch.cat([first.detach().lerp(first, regions / traced), rest], 1)

    def _summaries(self, branch: PatchBranch, patches: Tensor) -> Tensor:
        """`[B, N, k*k, D]` to `[B, N, DEPTH, width]`."""
        at_once = max(1, (PATCHES_AT_ONCE_ON_CPU if patches.is_cpu else PATCHES_AT_ONCE_ON_GPU) // patches.shape[2])
        groups = patches.split(max(1, at_once // patches.shape[1]))
        pieces = [branch(self.magnified(piece)) for group in groups for piece in group.flatten(0, 1).split(at_once)]
        return torch.unflatten(torch.cat(pieces), 0, patches.shape[:2])
