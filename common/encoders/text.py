"""Sentences to vectors: with an image encoder's text side, or with any sentence encoder that `transformers` loads."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from fedslide.common.encoders.hub import fetch
from fedslide.common.encoders.loading import load_pretrained, load_titan, quiet_transformers
from fedslide.common.encoders.table import ENCODERS
from fedslide.common.output.progress import progress
from fedslide.common.runtime.errors import InputError

SENTENCE_ENCODER_FILES = ("config.json", "model.safetensors", "tokenizer_config.json")


@torch.no_grad()
def encode_sentences(name: str, sentences: Sequence[str]) -> Tensor:
    """`[sentences, T]`."""
    with progress("Encoding the prompts"):
        return _load(name)(list(sentences))


@cache
def _load(name: str) -> Callable[[list[str]], Tensor]:
    paired = ENCODERS.get(name)
    if paired and not paired.has_text_side:
        raise InputError(f"{name} has no text side. Name titan, plip or a sentence encoder as the text encoder.")
    folder = fetch(paired.repository, paired.files) if paired else fetch(name, SENTENCE_ENCODER_FILES)
    if paired and paired.family == "titan":
        titan = load_titan(folder)
        inner = titan.text_encoder.tokenizer.tokenizer
        inner.batch_encode_plus = inner.__call__  # TITAN calls it by this name, which transformers 5 has dropped.
        return lambda sentences: titan.encode_text(titan.text_encoder.tokenizer(sentences), normalize=True)

    model = load_pretrained(folder)
    tokenizer = quiet_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    longest = getattr(model.config, "text_config", model.config).max_position_embeddings

    def encode(sentences: list[str]) -> Tensor:
        tokens = tokenizer(sentences, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        if model.config.model_type == "clip":
            pooled = model.text_model(tokens["input_ids"], tokens["attention_mask"]).pooler_output
            return torch.as_tensor(model.text_projection(pooled))
        mask = tokens["attention_mask"][..., None]
        return torch.as_tensor((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))

    return encode
