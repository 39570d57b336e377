"""LazySlide's side of the extraction benchmark. It runs in LazySlide's own environment, and prints images a second."""

import sys
import time
from importlib import import_module
from typing import Any


def main(slide: str, weights: str, device: str) -> None:
    lazyslide, torch = import_module("lazyslide"), import_module("torch")
    transforms = import_module("torchvision.transforms.v2")
    model = import_module("transformers").AutoModel.from_pretrained(weights).eval().to(device)
    steps = [
        transforms.ToImage(),
        transforms.Resize(224, antialias=True),
        transforms.ToDtype(torch.float32, scale=True),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]

    def encode(images: Any) -> Any:
        return model(images).pooler_output.flatten(1)

    with torch.inference_mode():
        encode(torch.zeros(8, 3, 224, 224, device=device))
    wsi = lazyslide.open_wsi(slide, reader="openslide")
    # Like the baseline, it is not charged for finding the tissue.
    lazyslide.pp.find_tissues(wsi)
    lazyslide.pp.tile_tissues(wsi, 256, mpp=1.0)
    started = time.perf_counter()
    features = lazyslide.tl.feature_extraction(
        wsi, encode, transform=transforms.Compose(steps), device=device, pbar=False, return_features=True
    )
    print(len(features) / (time.perf_counter() - started))


if __name__ == "__main__":
    main(*sys.argv[1:])
