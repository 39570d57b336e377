"""Reading at a true scale, and finding tissue."""

import cv2
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image, ImageCms

from fedslide import InputError
from fedslide.client.slides.layout import lay_out
from fedslide.client.slides.levels import UnreadableError
from fedslide.client.slides.macenko import DENSITY, TARGET_STAINS, Macenko, estimate_stains
from fedslide.client.slides.scan import Box, Scan
from fedslide.client.slides.tissue import find_tissue
from fedslide.common.encoders.tilings import TILINGS
from fedslide.simulations.synthetic.slides import Look, Stain, draw_texture
from slides import blob_slide, corrupt_tiles, glass, tiff_slide, tissue

REGIONS = TILINGS["regions"]


def corners(layout):
    return [(round(region.box.x), round(region.box.y)) for region in layout.regions]


@pytest.mark.parametrize("stored_tiles", [True, False])
@pytest.mark.parametrize(
    ("mpp", "downsamples"), [(0.59, (1, 2)), (0.61, (1, 2)), (0.25, (1, 3.999)), (0.25, (1, 16)), (2.0, (1,))]
)
def test_every_patch_has_the_same_microns(tmp_path, mpp, downsamples, stored_tiles):
    pixels = glass(round(1100 / mpp), round(1100 / mpp))
    pixels[round(200 / mpp) : round(900 / mpp), round(100 / mpp) : round(700 / mpp)] = (200, 80, 160)
    layout = lay_out(Scan(tiff_slide(tmp_path / "a.tif", pixels, mpp, downsamples), stored_tiles=stored_tiles), REGIONS)
    assert layout.reader == ("tiles" if stored_tiles else "openslide")
    (region,) = layout.regions
    square = cv2.boundingRect((layout.read(region)[..., 1] < 160).astype(np.uint8))
    np.testing.assert_allclose(square, (100, 200, 600, 700), atol=2)


@pytest.mark.parametrize(
    "options", [{}, {"compression": "deflate"}, {"compression": "lzw"}, {"compression": None}, {"tile": (240, 240)}]
)
def test_stored_tiles_are_openslides_pixels(tmp_path, options):
    path = tiff_slide(tmp_path / "a.tif", tissue(700, 600), 1.0, **options)
    ours, theirs = (
        Scan(path, stored_tiles=direct).read(Box(100, 50, 1024, 1024), 1024, 1024) for direct in (True, False)
    )
    assert np.abs(ours.astype(int) - theirs).max() <= 1
    assert (ours[550:] == 255).all() and (ours[:, 600:] == 255).all()


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "tcga-no-mpp.svs"])
def test_real_aperio_tiles_are_openslides_pixels(real_data, name):
    scans = [Scan(real_data / "slides" / name, 0.5, direct) for direct in (True, False)]
    for side, tolerance in ((1024, 0.01), (2048, 3)):
        ours, theirs = (scan.read(Box(100, 600, side, side), 1024, 1024) for scan in scans)
        assert np.abs(ours.astype(int) - theirs).mean() < tolerance


def test_no_resolution_or_an_absurd_one_is_refused_by_name(tmp_path):
    blob_slide(tmp_path / "none.svs", (600, 600), mpp=None)
    tiff_slide(tmp_path / "print.tif", tissue(600, 600), resolution=(72, 72), resolutionunit="INCH")
    for name, complaint in (("none.svs", "no resolution"), ("print.tif", "implausible resolution of 352.8")):
        with pytest.raises(InputError, match=f"{name} states .*{complaint}.*--mpp"):
            Scan(tmp_path / name)
        assert Scan(tmp_path / name, mpp=0.5).mpp == (0.5, 0.5)


def test_the_resolution_wins_and_is_correctly_divided(tmp_path):
    fraction = (4_000_000, 101)
    path = tiff_slide(
        tmp_path / "a.tif", tissue(300, 300), resolution=(fraction, fraction), resolutionunit="CENTIMETER"
    )
    assert Scan(path).mpp == pytest.approx((0.2525, 0.2525))
    # This slide says that its objective is 20x, which would be 0.5.
    assert Scan(blob_slide(tmp_path / "b.svs", (300, 300), mpp=0.25)).mpp == (0.25, 0.25)


def test_transparent_areas_are_background(tmp_path):
    pixels = np.dstack([tissue(3072, 1024), np.full((1024, 3072), 255, np.uint8)])
    pixels[:, 1500:] = 0
    path = tiff_slide(
        tmp_path / "a.tif", pixels, 1.0, compression="deflate", extrasamples=["assocalpha"], photometric="rgb"
    )
    layout = lay_out(Scan(path), REGIONS)
    assert corners(layout) == [(0, 0), (1024, 0)]
    assert (layout.read(layout.regions[1])[:, 480:] == 255).all()


def test_scan_bounds_give_absolute_coordinates(tmp_path, monkeypatch):
    pixels = np.zeros((1600, 2200, 3), np.uint8)
    pixels[500:1524, 1100:2124] = tissue(1024, 1024)
    bounds = {
        "openslide.bounds-x": "1100",
        "openslide.bounds-y": "500",
        "openslide.bounds-width": "1024",
        "openslide.bounds-height": "1024",
    }
    stated = openslide.OpenSlide.properties.fget
    monkeypatch.setattr(openslide.OpenSlide, "properties", property(lambda slide: {**stated(slide), **bounds}))
    layout = lay_out(Scan(tiff_slide(tmp_path / "a.tif", pixels, 1.0, compression="deflate")), REGIONS)
    assert corners(layout) == [(1100, 500)]
    assert np.array_equal(layout.read(layout.regions[0]), tissue(1024, 1024))


@pytest.mark.parametrize("stored_tiles", [True, False])
def test_a_corrupt_tile_spoils_only_its_own_region(tmp_path, stored_tiles):
    path = blob_slide(tmp_path / "a.svs", downsamples=(1,))
    corrupt_tiles(path, [2 * 8 + 2])
    layout = lay_out(Scan(path, stored_tiles=stored_tiles), REGIONS)
    assert 0 < layout.thumbnail.unreadable_share < 0.1
    with pytest.raises(UnreadableError):
        layout.read(layout.regions[0])
    assert [layout.read(region).shape for region in layout.regions[1:]] == [(1024, 1024, 3)] * 3


@pytest.mark.parametrize("stored_tiles", [True, False])
def test_an_icc_profile_is_not_applied(tmp_path, stored_tiles):
    profile = (
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
        .tobytes()
        .replace(b"rXYZ", b"tXYZ")
        .replace(b"bXYZ", b"rXYZ")
        .replace(b"tXYZ", b"bXYZ")
    )
    path = tiff_slide(tmp_path / "a.tif", tissue(512, 512), 1.0, compression="deflate", iccprofile=profile)
    assert openslide.OpenSlide(path).color_profile is not None
    assert np.array_equal(Scan(path, stored_tiles=stored_tiles).read(Box(0, 0, 512, 512), 512, 512), tissue(512, 512))


def faded(pixels, strength):
    return (243 - strength * (243 - pixels.astype(float))).astype(np.uint8)


def test_faint_tissue_pale_beside_dark_and_a_needle_core_are_kept(tmp_path):
    pixels = glass(2048, 1024)  # 4 um to a pixel, so a region is 256 pixels.
    pixels[:256, :256] = tissue(256, 256)
    pixels[:256, 256:512] = faded(tissue(256, 256), 0.25)
    pixels[512:768, :256] = faded(tissue(256, 256), 0.15)
    pixels[500:525, 1100:1500] = tissue(400, 25)  # 0.16 mm2, across four regions
    found = corners(lay_out(Scan(tiff_slide(tmp_path / "a.tif", pixels, 4.0)), REGIONS))
    assert [corner for corner in found if corner[0] < 1024] == [(0, 0), (256, 0), (0, 512)]
    core = {corner for corner in found if corner[0] >= 1024}
    assert len(core) >= 2 and core <= {(x, y) for x in (1024, 1280) for y in (256, 512)}


@pytest.mark.parametrize("colour", [(255, 255, 255), (225, 225, 225), (240, 235, 220), (238, 228, 238), (0, 0, 0)])
def test_a_blank_slide_of_any_tint_has_no_tissue(colour):
    noise = np.random.default_rng(0).integers(-3, 4, (300, 300, 3))
    assert not find_tissue((colour + noise).clip(0, 255).astype(np.uint8), 16).tissue.any()


@pytest.mark.parametrize("ink", [(20, 120, 70), (30, 60, 180), (20, 20, 25), (210, 20, 25), (60, 160, 200)])
def test_pen_ink_is_left_out_and_painted_out(tmp_path, ink):
    pixels = glass(1024, 512)
    pixels[:, :512] = tissue(512, 512)
    pixels[40:100] = ink
    pixels[:, 780:1000] = ink
    layout = lay_out(Scan(tiff_slide(tmp_path / "a.tif", pixels, 4.0)), REGIONS)
    assert corners(layout) == [(0, 0), (256, 0), (0, 256), (256, 256)]
    region = layout.read(layout.regions[0])
    assert (region[160:400] == 255).all()
    assert (region[500:] == 255).all(2).mean() < 0.01


@pytest.mark.parametrize(
    ("name", "inked", "clean"),
    [
        ("green", [(400, 60), (250, 400), (290, 520)], [(100, 50), (600, 300), (400, 450)]),
        ("red", [(100, 200), (60, 300)], [(350, 150), (430, 300)]),
    ],
)
def test_real_pen_marks(real_data, name, inked, clean):
    masks = find_tissue(np.array(Image.open(real_data / "slides" / f"pen-{name}.png").convert("RGB")), 4)
    assert all(masks.ink[y, x] and not masks.tissue[y, x] for x, y in inked)
    assert all(masks.tissue[y, x] for x, y in clean)


def test_overlapping_tiling(tmp_path):
    layout = lay_out(Scan(tiff_slide(tmp_path / "a.tif", tissue(2048, 1024), 0.5)), TILINGS["overlap"])
    assert corners(layout) == [(0, 0), (512, 0), (1024, 0)]
    assert layout.read(layout.regions[0]).shape == (512, 512, 3)


def test_macenko_finds_the_stains_and_brings_laboratories_together():
    look = Look(lumen=20, lumina_per_mm2=40)
    pale, dark = (
        draw_texture(look, stain, 1.0, np.random.default_rng(0)) for stain in (Stain(0.7, 1.2), Stain(1.3, 0.7))
    )
    assert ((estimate_stains(DENSITY[dark.reshape(-1, 3)]) * TARGET_STAINS).sum(0) > 0.98).all()
    before = np.abs(pale.astype(int) - dark).mean()
    after = np.abs(Macenko.fit([pale])(pale).astype(int) - Macenko.fit([dark])(dark)).mean()
    assert after < before / 2
    blank = np.full((64, 64, 3), 255, np.uint8)
    assert np.array_equal(Macenko.fit([dark])(blank), blank)
    assert np.array_equal(Macenko.fit([blank])(dark), dark)


def test_aperios_missing_tiles_are_drawn_from_the_finer_level(tmp_path):
    path = blob_slide(tmp_path / "a.svs", downsamples=(1, 4))
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        counts = tiff.pages[1].tags["TileByteCounts"]
        counts.overwrite((0, *counts.value[1:]))
    assert Scan(path).read(Box(512, 512, 256, 256), 64, 64)[..., 1].mean() < 200
