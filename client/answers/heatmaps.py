"""A slide's heatmap as a picture, as crops of its top regions, and as GeoJSON for QuPath."""

import json
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from fedslide.client.answers.geometry import Geometry
from fedslide.client.slides.levels import WHITE, Pixels, UnreadableError
from fedslide.client.slides.scan import Box, Scan
from fedslide.client.slides.thumbnail import make_thumbnail
from fedslide.common.storage.files import make_folder, write_file

TOP_REGIONS = 4
LONGEST_SIDE, PAGE_SIDE, CROP_SIDE, PAGE_CROP_SIDE = 1280, 560, 512, 168
# Neither is a colour of haematoxylin or eosin, and they differ to colour-blind eyes too.
FOR, AGAINST, NEUTRAL = np.array([255, 140, 0]), np.array([0, 110, 255]), np.array([225, 225, 225])
MOST_OPACITY = 0.55
BARE_REGION_SIDE = 16
# Colour maps. A strength from -1 to 1 is a level from 1 to 255.
_STRENGTHS = ((np.arange(256) - 128) / 127).reshape(256, 1, 1)
TINTS = (MOST_OPACITY * np.abs(_STRENGTHS) * np.where(_STRENGTHS > 0, FOR, AGAINST)).round().astype(np.uint8)
GROUND_SHOWN = ((1 - MOST_OPACITY * np.abs(_STRENGTHS)) * np.full(3, 255)).round().astype(np.uint8)
BARE_GROUND = np.where(np.arange(256).reshape(256, 1, 1), NEUTRAL, WHITE).astype(np.uint8)


@dataclass(frozen=True)
class Pictures:
    """Small JPEGs, for the page."""

    heatmap: bytes
    crops: list[bytes]
    positions: list[str]


def write_heatmap(
    folder: Path, geometry: Geometry, relevance: NDArray[np.float32], answer: str, scan: Scan | None
) -> Pictures:
    """Without the slide, regions are drawn on white, and there are no crops."""
    # A few extreme regions would otherwise leave the rest colourless.
    strength = (relevance / (np.quantile(np.abs(relevance), 0.98) or 1)).clip(-1, 1)
    top = np.argsort(-relevance, kind="stable")[:TOP_REGIONS].tolist()
    picture = _draw(geometry, strength, top, scan)
    _write_png(make_folder(folder) / "heatmap.png", picture)
    if not geometry.in_microns:
        write_file(folder / "regions.geojson", _geojson(geometry, relevance, strength, top, answer))
    crops = [_crop(scan, geometry, region) for region in top] if scan else []
    for rank, crop in enumerate(crops, 1):
        _write_png(folder / f"top{rank}.png", crop)
    unit = "µm" if geometry.in_microns else "px"
    positions = ["{:.0f}, {:.0f} ".format(*geometry.corners[region]) + unit for region in top]
    return Pictures(_jpeg(picture, PAGE_SIDE), [_jpeg(crop, PAGE_CROP_SIDE) for crop in crops], positions)


def remove_heatmap(folder: Path) -> None:
    """An earlier run's pictures must not pass for this answer's."""
    for name in ("heatmap.png", "regions.geojson", *(f"top{rank + 1}.png" for rank in range(TOP_REGIONS))):
        (folder / name).unlink(missing_ok=True)


def _draw(geometry: Geometry, strength: NDArray[np.floating], top: list[int], scan: Scan | None) -> Pixels:
    low, high = geometry.corners.min(0) - geometry.side, geometry.corners.max(0) + 2 * geometry.side
    bounds = scan.bounds if scan else Box(*low, *(high - low))
    extent = max(bounds.width, bounds.height)
    scale = (
        LONGEST_SIDE if scan else np.clip(BARE_REGION_SIDE * extent / geometry.side, PAGE_SIDE, LONGEST_SIDE)
    ) / extent
    size = max(1, round(bounds.width * scale)), max(1, round(bounds.height * scale))
    boxes = ((geometry.corners[:, None] + [[0], [geometry.side]] - bounds[:2]) * scale).round().clip(0).astype(int)
    # Regions may overlap, so each pixel takes the mean of those that cover it.
    total, covers = (_covering(boxes, values, size) for values in (strength, np.ones_like(strength)))
    if scan:
        ground = cv2.resize(make_thumbnail(scan).pixels, size, interpolation=cv2.INTER_AREA)
    else:
        ground = cv2.applyColorMap((covers > 0).view(np.uint8), BARE_GROUND)
    levels = cv2.convertScaleAbs(total / covers.clip(min=1), alpha=127, beta=128)
    shown = cv2.multiply(ground, cv2.applyColorMap(levels, GROUND_SHOWN), scale=1 / 255)
    picture = np.asarray(cv2.add(shown, cv2.applyColorMap(levels, TINTS)), np.uint8)
    for rank, (corner, opposite) in enumerate(boxes[top].tolist(), 1):
        cv2.rectangle(picture, corner, opposite, (0, 0, 0), 2)
        for colour, thickness in (((255, 255, 255), 6), ((0, 0, 0), 2)):
            place = corner[0] + 5, corner[1] + 28
            cv2.putText(picture, str(rank), place, cv2.FONT_HERSHEY_SIMPLEX, 1, colour, thickness, cv2.LINE_AA)
    return picture


def _covering(boxes: NDArray[np.int64], values: NDArray[np.floating], size: tuple[int, int]) -> NDArray[np.float32]:
    """For each pixel, the sum of the values of the boxes that cover it. A box is at least one pixel."""
    (left, upper), (right, lower) = (
        boxes[:, 0].clip(max=size).T,
        np.maximum(boxes[:, 1], boxes[:, 0] + 1).clip(max=size).T,
    )
    changes = np.zeros((size[1] + 1, size[0] + 1))
    for rows, columns, sign in ((upper, left, 1), (upper, right, -1), (lower, left, -1), (lower, right, 1)):
        np.add.at(changes, (rows, columns), sign * values)
    return cv2.integral(changes)[1:-1, 1:-1].astype(np.float32)


def _crop(scan: Scan, geometry: Geometry, region: int) -> Pixels:
    x, y = geometry.corners[region]
    try:
        return scan.read(Box(x, y, geometry.side, geometry.side), CROP_SIDE, CROP_SIDE)
    except UnreadableError:
        return np.full((CROP_SIDE, CROP_SIDE, 3), WHITE, np.uint8)


def _geojson(
    geometry: Geometry, relevance: NDArray[np.float32], strength: NDArray[np.floating], top: list[int], answer: str
) -> str:
    """Every region is a detection, and the top ones are annotations too.

    Numbers go straight into the text, since nested lists for tens of thousands of regions take most of a second.
    """
    near = geometry.corners - geometry.origin
    edges = (list(map(repr, edge)) for edge in np.hstack([near, near + geometry.side]).round(1).T.tolist())
    outlines = [
        '{"type": "Feature", "geometry": {"type": "Polygon", "coordinates": '
        f"[[[{left}, {upper}], [{right}, {upper}], [{right}, {lower}], [{left}, {lower}], [{left}, {upper}]]]}}, "
        f'"properties": {{"measurements": {{"relevance": {value:.4g}}}, '
        for left, upper, right, lower, value in zip(*edges, relevance.tolist(), strict=True)
    ]
    hues = np.where(strength[:, None] > 0, FOR, AGAINST)
    colours = (NEUTRAL + np.abs(strength)[:, None] * (hues - NEUTRAL)).astype(int)
    features = [
        f'{outline}"objectType": "detection", "color": [{red}, {green}, {blue}]}}}}'
        for outline, red, green, blue in zip(outlines, *colours.T.tolist(), strict=True)
    ]
    features += [
        f'{outlines[region]}"objectType": "annotation", "name": {json.dumps(f"Top {rank} for {answer}")}}}}}'
        for rank, region in enumerate(top, 1)
    ]
    return f'{{"type": "FeatureCollection", "features": [{", ".join(features)}]}}'


def _write_png(path: Path, picture: Pixels) -> None:
    write_file(path, cv2.imencode(".png", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))[1].tobytes())


def _jpeg(picture: Pixels, side: int) -> bytes:
    scale = side / max(picture.shape[:2])
    size = max(1, round(picture.shape[1] * scale)), max(1, round(picture.shape[0] * scale))
    return bytes(simplejpeg.encode_jpeg(cv2.resize(picture, size, interpolation=cv2.INTER_AREA), quality=80))
