"""Glass that is not white, and tissue that is not pink. All of it is synthetic."""

import cv2
import numpy as np
import pytest

from fedslide.client.slides.layout import lay_out
from fedslide.client.slides.scan import Scan
from fedslide.client.slides.tissue import find_tissue
from fedslide.common.encoders.tilings import TILINGS
from slides import glass, tiff_slide, tissue

PIECE = np.s_[1024:2048, 1024:3072]


def slide(piece=None):
    pixels = glass(4096, 3072)
    pixels[PIECE] = tissue(2048, 1024) if piece is None else piece
    return pixels


def laid_out(tmp_path, pixels):
    layout = lay_out(Scan(tiff_slide(tmp_path / "a.tif", pixels, 1.0)), TILINGS["regions"])
    assert [(region.box.x, region.box.y) for region in layout.regions] == [(1024, 1024), (2048, 1024)]
    assert not layout.masks.ink.any()
    return layout


@pytest.mark.parametrize("lamp", [(238, 226, 190), (228, 214, 230), (205, 220, 238), (178, 172, 160)])
@pytest.mark.parametrize("unscanned", [None, 255, 0])
def test_tinted_or_dim_glass_is_no_tissue(tmp_path, lamp, unscanned):
    pixels = cv2.multiply(slide(), (*(channel / 243 for channel in lamp), 0))
    if unscanned is not None:
        pixels[:, :768] = pixels[:500] = unscanned
    laid_out(tmp_path, pixels)


def test_black_that_was_never_scanned_takes_no_tissue_with_it_and_is_not_encoded(tmp_path):
    pixels = np.zeros((3072, 4096, 3), np.uint8)
    pixels[1200:2048, 1024:3072] = tissue(2048, 848)
    layout = laid_out(tmp_path, pixels)
    region = layout.read(layout.regions[0])
    assert (region[:170] == 255).all() and (region[230:980, 50:] == 255).all(2).mean() < 0.01


@pytest.mark.parametrize(
    ("absorbs", "strength"), [((0.27, 0.57, 0.78), 4), ((0.27, 0.57, 0.78), 9), ((0.12, 1, 0.85), 2.6)]
)
def test_dense_dab_and_blood_are_no_ink(tmp_path, absorbs, strength):
    piece = tissue(2048, 1024)
    mottle = cv2.resize(np.random.default_rng(0).uniform(0.4, 1.6, (80, 100)), (1000, 800))
    piece[100:900, :1000] = 243 * np.exp(-strength * mottle[..., None] * absorbs)
    assert laid_out(tmp_path, slide(piece)).masks.tissue.mean() > 0.16


def test_fat_is_kept_at_any_size_of_thumbnail_and_scratches_are_not(tmp_path):
    def net(colour):
        piece, cells = glass(2048, 1024), cv2.Subdiv2D((0, 0, 2049, 1025))
        cells.insert((np.random.default_rng(0).random((300, 2)) * (2048, 1024)).tolist())
        for outline in cells.getVoronoiFacetList([])[0]:
            cv2.polylines(piece, [outline.astype(np.int32)], True, colour)
        return slide(piece)

    laid_out(tmp_path, net((210, 135, 185)))
    for colour, share in (((210, 135, 185), 1 / 6), ((150, 150, 150), 0)):
        small = cv2.resize(net(colour), (256, 192), interpolation=cv2.INTER_AREA)
        assert find_tissue(small, 16).tissue.mean() == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize(
    ("name", "mpp", "counts"), [("CMU-1-Small-Region.svs", None, [2, 12]), ("tcga-no-mpp.svs", 0.5, None)]
)
def test_real_glass_is_not_taken_for_fat(real_data, name, mpp, counts, monkeypatch):
    def regions():
        scan = Scan(real_data / "slides" / name, mpp)
        return [[region.box for region in lay_out(scan, TILINGS[tiling]).regions] for tiling in ("regions", "overlap")]

    found = regions()
    monkeypatch.setattr("fedslide.client.slides.tissue.FAINTEST_WALLS", np.inf)
    assert found == regions() and counts in (None, list(map(len, found)))


@pytest.mark.parametrize("fill", [230, 30, 64])
def test_a_grey_fill_is_neither_glass_nor_ink(tmp_path, fill):
    pixels = cv2.multiply(slide(), (238 / 243, 226 / 243, 190 / 243, 0))
    pixels[:, :1000] = fill
    laid_out(tmp_path, pixels)


@pytest.mark.parametrize(("pen", "top"), [((220, 35, 45), 350), ((45, 32, 22), 60)])
def test_red_ink_on_tissue_and_brownish_black_on_glass_are_ink(pen, top):
    pixels = cv2.resize(slide(), (1024, 768), interpolation=cv2.INTER_AREA)
    stroke = np.s_[top : top + 70, 300:720]
    pixels[stroke] = pixels[stroke] * np.divide(pen, 243)
    assert find_tissue(pixels, 4).ink[stroke].mean() > 0.9
