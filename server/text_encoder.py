"""Sentences to vectors, with any sentence encoder that `transformers` loads without remote code."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fedslide.common.errors import InputError
from fedslide.common.hub import fetch

FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


@cache
def _load(name: str) -> tuple[Any, Any]:
    folder = fetch(name, FILES)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return transformers.AutoTokenizer.from_pretrained(folder), transformers.AutoModel.from_pretrained(folder).eval()
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot be loaded as a text encoder: {error}") from None


@torch.no_grad()
def encode_sentences(name: str, sentences: Sequence[str]) -> Tensor:
    """`[sentences, T]`: the mean of each one's token vectors."""
    tokenizer, model = _load(name)
    tokens = tokenizer(list(sentences), padding=True, truncation=True, return_tensors="pt")
    mask: Tensor = tokens["attention_mask"][..., None]
    states: Tensor = model(**tokens).last_hidden_state
    return (states * mask).sum(1) / mask.sum(1)
