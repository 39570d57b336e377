"""Slides whose tags, streams and pages do not say what they seem to."""

import io

import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

import fedslide
from fedslide import InputError
from fedslide.client.slides.layout import lay_out
from fedslide.client.slides.scan import Box, Scan
from fedslide.common.encoders.tilings import TILINGS
from slides import QUICK_ENCODER, blob_slide, dicom_slide, glass, tiff_slide, tissue

PICTURE = glass(1024, 1024)
PICTURE[256:768, 128:640] = tissue(512, 512)
WHOLE = Box(0, 0, 1024, 1024)


def gap(scan, side=1024):
    expected = cv2.resize(PICTURE, (side, side), interpolation=cv2.INTER_AREA)
    return np.abs(scan.read(WHOLE, side, side).astype(int) - expected).mean()


def stored(path, encode, compression, photometric="rgb", **options):
    """Aperio's layout, with each tile's bytes just as `encode` gives them."""
    pieces = PICTURE.reshape(4, 256, 4, 256, 3).swapaxes(1, 2).reshape(16, 256, 256, 3)
    options |= {"tile": (256, 256), "description": "Aperio\n|MPP = 1", "metadata": None, "compression": "zlib"}
    tifffile.imwrite(path, map(encode, pieces), shape=PICTURE.shape, dtype="uint8", photometric="rgb", **options)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(compression)
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite({"rgb": 2, "ycbcr": 6}[photometric])
    return path


def jpeg(holds, says, subsampling=0):
    def encode(tile):
        values = np.asarray(Image.fromarray(tile).convert("YCbCr")) if holds == "ycbcr" else tile
        image = Image.frombytes("YCbCr" if says == "ycbcr" else "RGB", (256, 256), values.tobytes())
        image.save(stream := io.BytesIO(), "JPEG", quality=95, subsampling=subsampling, keep_rgb=says == "rgb")
        return stream.getvalue()

    return encode


@pytest.mark.parametrize("tag", ["rgb", "ycbcr"])
@pytest.mark.parametrize("says", ["rgb", "ycbcr"])
def test_the_tiff_tag_decides_a_jpeg_tiles_colours_as_in_openslide(tmp_path, tag, says):
    path = stored(tmp_path / "a.svs", jpeg(tag, says), 7, tag, extratags=[(530, "H", 2, (1, 1), False)])
    theirs = np.asarray(openslide.OpenSlide(path).read_region((0, 0), 0, (1024, 1024)))[..., :3]
    assert Scan(path).levels[0].reader == "tiles" and gap(Scan(path)) < 4 and gap(Scan(path), 256) < 4
    assert np.abs(Scan(path).read(WHOLE, 1024, 1024).astype(int) - theirs).max() <= 1


def test_subsampled_tiles_are_ycbcr_whatever_the_tag(tmp_path):
    assert gap(Scan(stored(tmp_path / "a.svs", jpeg("ycbcr", "ycbcr", 2), 7))) < 4


def test_a_subsampling_tag_means_nothing_to_jpeg_2000(tmp_path):
    def encode(tile):
        return imagecodecs.jpeg2k_encode(tile, codecformat="j2k")

    assert gap(Scan(stored(tmp_path / "a.svs", encode, 33005, extratags=[(530, "H", 2, (2, 1), False)]))) < 1


def test_colours_that_no_reader_can_know_to_be_mislabelled_are_refused(tmp_path):
    dicom = dicom_slide(tmp_path / "series", np.asarray(Image.fromarray(PICTURE).convert("YCbCr")), 1.0)
    for path in (
        next(dicom.iterdir()),
        stored(tmp_path / "a.svs", jpeg("ycbcr", "ycbcr"), 7),
        stored(tmp_path / "b.svs", jpeg("rgb", "ycbcr"), 7, "ycbcr"),
    ):
        with pytest.raises(InputError, match="colour space"):
            lay_out(Scan(path), TILINGS["regions"])


@pytest.mark.parametrize("size", [(512, 200), (256, 256)])
def test_a_photograph_of_the_label_is_no_level(tmp_path, size):
    label = np.full((size[1], size[0], 3), 235, np.uint8)
    cv2.putText(label, "AB 12", (5, 60), cv2.FONT_HERSHEY_SIMPLEX, 2, (20, 20, 20), 14)
    path = tiff_slide(tmp_path / "a.tif", PICTURE, 1.0, (1, 1.5))
    tifffile.imwrite(path, label, append=True, subfiletype=1, tile=(128, 128), compression="deflate", metadata=None)
    assert openslide.OpenSlide(path).level_count == 3
    assert max(level.downsample for level in Scan(path).levels) == pytest.approx(12, rel=0.01)
    assert all(gap(Scan(path), side) < 4 for side in (256, 300, 200))


def test_a_slide_that_is_too_coarse_is_not_enlarged(tmp_path):
    blob_slide(tmp_path / "coarse.svs", (600, 600), mpp=2.0)
    (outcome,) = fedslide.extract(tmp_path / "coarse.svs", tmp_path / "out", **QUICK_ENCODER)
    assert outcome.status == "failed" and "2 um/px" in outcome.reason and "1 um/px" in outcome.reason


@pytest.mark.parametrize("compression", ["jpeg", "jpeg2000", 33003, "lzw"])
@pytest.mark.parametrize("layout", ["together", "a page each", "planes", "backwards"])
def test_ome_tiff(tmp_path, compression, layout):
    metadata = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.25}
    options = {"tile": (128, 128), "compression": compression, "photometric": "rgb"}
    if layout == "planes":
        options["planarconfig"] = "separate"
    elif layout != "together":
        options["photometric"], metadata["axes"] = "minisblack", "CYX"
        metadata["Channel"] = {"Name": ["Blue", "Green", "Red"] if layout == "backwards" else ["0", "1", "2"]}

    def arranged(pixels):
        pixels = pixels[..., ::-1] if layout == "backwards" else pixels
        return pixels if layout == "together" else np.moveaxis(pixels, 2, 0).copy()

    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif", ome=True) as tiff:
        tiff.write(glass(300, 100), photometric="rgb", metadata={"Name": "label"})
        tiff.write(arranged(PICTURE), subifds=1, metadata=metadata, **options)
        tiff.write(arranged(cv2.resize(PICTURE, (256, 256), interpolation=cv2.INTER_AREA)), subfiletype=1, **options)
    scan = Scan(path)
    assert scan.mpp == pytest.approx((0.25, 0.25)) and gap(scan) < 4 and gap(scan, 256) < 4
    assert scan.level_for(4)._page.imagewidth == 256


def test_fluorescence_is_refused_by_its_channels(tmp_path):
    for name, channels, kind in (("a", 5, np.uint8), ("b", 3, np.uint16)):
        path = tmp_path / f"{name}.ome.tif"
        tifffile.imwrite(
            path,
            np.ones((channels, 256, 256), kind),
            tile=(128, 128),
            photometric="minisblack",
            metadata={"axes": "CYX"},
        )
        with pytest.raises(InputError, match=f"{channels} channels"):
            Scan(path, 0.5)


def test_a_pyramid_in_subifds_is_used(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        options = {"tile": (128, 128), "compression": "deflate", "metadata": None}
        tiff.write(PICTURE, subifds=1, **options)
        tiff.write(cv2.resize(PICTURE, (256, 256), interpolation=cv2.INTER_AREA), subfiletype=1, **options)
    assert [level.downsample for level in Scan(tmp_path / "a.tif", 1.0).levels] == [1, 4]
