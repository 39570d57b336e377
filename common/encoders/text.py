"""Sentences to vectors: with an image encoder's text side, or with any sentence encoder that `transformers` loads."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedslide.common.encoders.hub import fetch, revision_of
from fedslide.common.encoders.loading import load_pretrained, load_titan, quiet_transformers
from fedslide.common.encoders.table import DEFAULT_TEXT_ENCODER, DEFAULT_TEXT_REVISION, ENCODERS
from fedslide.common.output.progress import progress
from fedslide.common.runtime.errors import InputError

SENTENCE_ENCODER_FILES = ("config.json", "model.safetensors", "tokenizer_config.json")


@torch.no_grad()
def encode_sentences(name: str, sentences: Sequence[str], revision: str | None = None) -> Tensor:
    """`[sentences, T]`."""
    with progress("Encoding the prompts"):
        return _load(name, revision)(list(sentences))


@cache
def folder_of(name: str, revision: str | None = None, again: bool = False) -> Path:
    paired = ENCODERS.get(name)
    if paired and not paired.has_text_side:
        raise InputError(f"{name} has no text side. Name titan, plip or a sentence encoder as the text encoder.")
    if paired:
        return fetch(paired.repository, paired.files, revision or paired.revision, paired.runs_remote_code, again)
    pinned = DEFAULT_TEXT_REVISION if name == DEFAULT_TEXT_ENCODER else None
    return fetch(name, SENTENCE_ENCODER_FILES, revision or pinned, again=again)


def _tokenizer(folder: Path) -> Any:
    """None unless it tells words apart. Without its vocabulary's file it loads all the same, and knows no word."""
    with suppress(OSError, ValueError, TypeError):
        tokenizer = quiet_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if len({tuple(tokenizer(word)["input_ids"]) for word in ("lung", "skin", "cell")}) > 1:
            return tokenizer
    return None


@cache
def _load(name: str, revision: str | None) -> Callable[[list[str]], Tensor]:
    paired, folder = ENCODERS.get(name), folder_of(name, revision)
    if paired and paired.family == "titan":
        titan = load_titan(folder)
        inner = titan.text_encoder.tokenizer.tokenizer
        inner.batch_encode_plus = inner.__call__  # TITAN calls it by this name, which transformers 5 has dropped.
        return lambda sentences: titan.encode_text(titan.text_encoder.tokenizer(sentences), normalize=True)

    model = load_pretrained(folder)
    if (tokenizer := _tokenizer(folder)) is None:
        with suppress(InputError):
            tokenizer = _tokenizer(folder_of(name, revision_of(folder), again=True))
    if tokenizer is None:
        raise InputError(
            f"{folder} lacks its tokenizer's vocabulary, so all prompts would read alike. Copy the model's whole "
            "folder, with tokenizer.json, or let it be downloaded."
        )
    longest = getattr(model.config, "text_config", model.config).max_position_embeddings

    def encode(sentences: list[str]) -> Tensor:
        tokens = tokenizer(sentences, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        if model.config.model_type == "clip":
            pooled = model.text_model(tokens["input_ids"], tokens["attention_mask"]).pooler_output
            return torch.as_tensor(model.text_projection(pooled))
        mask = tokens["attention_mask"][..., None]
        return torch.as_tensor((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))

    return encode
