"""`predict`: a run's detections in new images, written in other tools' formats."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from spwood_data.analysis.counts import (
    ObjectCounts,
    check_zone_coverage,
    count_objects,
    read_zones,
    write_counts,
)
from spwood_data.concurrency import ProgressCallback
from spwood_data.errors import SpwoodError
from spwood_data.formats.map_objects import MapObjects
from spwood_data.formats.registry import DETECTION_FORMATS
from spwood_data.formatting import format_list
from spwood_data.images.georeferencing import Georeference, read_georeference
from spwood_data.images.image_files import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES
from spwood_data.loading.image_names import find_images
from spwood_data.storage.file_tree import scan_file_tree
from spwood_data.storage.files import normalize_image_name
from spwood_data.storage.output_directory import write_output
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances
from spwood_data.visualization.drawing import write_annotated_images
from spwood_train.checkpoint.run_directory import Run
from spwood_train.deployment.model_cache import prepare_predictor
from spwood_train.inference.predictor import Predictor
from spwood_train.inference.score_thresholds import apply_score_thresholds, load_score_thresholds
from spwood_train.inference.tta import TTA_TRANSFORMS

PredictionFormat = Literal["dota", "geojson", "gpkg", "csv", "coco", "yolo-obb", "pictures"]
_FORMATS = [*DETECTION_FORMATS, "pictures"]


@dataclass(frozen=True)
class PredictResult:
    """The output directory, its detections and their counts, and the images that were skipped."""

    folder: Path
    detections: Dataset  # in the readable images, down to the lowest score that was written
    unreadable: dict[Path, str]  # the error message of each image
    counts: ObjectCounts  # of the detections that reach their threshold
    score_thresholds: dict[str, float]  # by class


def predict(
    run: Path | str,
    images: Path | str,
    *,
    formats: Sequence[PredictionFormat] | PredictionFormat = "dota",
    score: float | None = None,
    zones: Path | str | None = None,
    zone_field: str | None = None,
    crs: str | None = None,
    tta: bool = False,
    skip_empty: bool = False,
    int8: bool | None = None,
    device: str | None = None,
    out: Path | str | None = None,
    force: bool = False,
    on_progress: ProgressCallback | None = None,
) -> PredictResult:
    """Detect objects in an image or a directory of them, by default into `predictions/`.

    Args:
        run: A finished run, or an ONNX file that `export` wrote.
        score: The minimum score. By default `dota` keeps every detection, which AP needs, and
            the other formats and the counts use the run's threshold for each class.
        zones: A GIS layer of polygons to count in, as a path or as `file.gpkg:layer`.
        zone_field: The field that names the zones. By default it is inferred.
        crs: The CRS of `zones`, if the layer states none.
        tta: Fuse the detections of four flipped and resized test-time augmentations.
        skip_empty: Search at full scale only near what a coarse pass detects. It is faster, and
            misses some faint objects.
        int8: Whether to use the quantized model. By default, on a CPU if the run stores one.
        force: Replace an earlier, unedited output.
    """
    names: Sequence[str] = [formats] if isinstance(formats, str) else formats
    if not names or not set(names) <= set(_FORMATS):
        raise SpwoodError(f"`formats` must be {', '.join(_FORMATS)}, not '{','.join(names)}'.")
    source, model_path = Path(images), Path(run)
    model = _open_model(model_path, tta, int8, device)
    dataset = _list_images(source)
    source_name = source.stem if source.is_file() else source.resolve().name
    directory = Path(out or Path("predictions", source_name))
    specs = {name: spec for name, spec in DETECTION_FORMATS.items() if name in names}
    if (zone_field or crs) and not zones:
        raise SpwoodError("`zone_field` and `crs` have no effect without `zones`.")
    zone_layer = read_zones(zones, zone_field, crs) if zones else None
    map_outputs = [spec.name for spec in specs.values() if spec.needs_georeferencing]
    if map_outputs or zone_layer:
        georeferences = _read_georeferences(dataset, source, [*map_outputs, "`zones`"][0])
        if zone_layer:
            check_zone_coverage(zone_layer, georeferences)
    unfiltered = [name for name, spec in specs.items() if spec.keeps_low_scores and score is None]

    inputs = [source, model_path]
    with write_output(directory, "prediction", force, inputs) as (staging, manifest):
        errors: dict[int, SpwoodError] = {}
        if isinstance(model, Run):
            transforms = TTA_TRANSFORMS if tta else TTA_TRANSFORMS[:1]
            predictor = prepare_predictor(model, dataset, device, transforms, int8=int8)
            thresholds = load_score_thresholds(model, predictor, score)
        else:
            predictor = model
            assert model.score_thresholds is not None
            thresholds = (
                model.score_thresholds
                if score is None
                else np.full(len(model.classes), float(score))
            )
        if skip_empty:
            predictor = predictor.skip_empty_regions(thresholds)
        detections = predictor.detect_dataset(dataset, on_progress, errors.__setitem__)
        if len(errors) == len(dataset.names):
            raise errors[0]
        detections = detections.select_images(~np.isin(range(len(dataset.names)), list(errors)))
        unreadable = {Path(str(dataset.paths[i])): str(error) for i, error in errors.items()}
        unreadable |= _find_unsupported_images(source)
        reliable = apply_score_thresholds(detections, thresholds, score)
        counts = count_objects(MapObjects.from_dataset(reliable), zone_layer)
        write_counts(counts, staging / "counts.csv")
        for name in dict.fromkeys(names):
            kept = detections if name in unfiltered else reliable
            if name in specs:
                specs[name].write_detections(kept, staging)
                continue
            write_annotated_images(
                staging / name, kept, None, value_range=predictor.value_range, bands=predictor.bands
            )
        by_class = dict(zip(detections.classes, thresholds.tolist(), strict=True))
        scores = {name: 0 if name in unfiltered else min(by_class.values()) for name in names}
        manifest.update(scores=scores, score_thresholds=by_class, tta=bool(tta))
        manifest.update(skip_empty=bool(skip_empty), unreadable=[path.name for path in unreadable])
    written = detections if unfiltered else reliable
    return PredictResult(directory, written, unreadable, counts, by_class)


def _open_model(path: Path, tta: bool, int8: bool | None, device: str | None) -> Run | Predictor:
    """Return the run in a directory, or the predictor of an ONNX file."""
    if path.is_dir() or path.suffix.lower() != ".onnx":
        return Run.open(path)
    if int8 is not None:
        raise SpwoodError(f"`int8={int8}` needs a run. The precision of {path} was set by export.")
    if device not in (None, "cpu"):
        raise SpwoodError("An ONNX file runs on the CPU. Omit `device`, or name the run.")
    return Predictor.from_onnx(path, tta=tta)


def _list_images(source: Path) -> Dataset:
    if not source.exists():
        raise SpwoodError(f"{source} does not exist. Name an image or a directory of images.")
    paths = find_images(source) if source.is_dir() else {normalize_image_name(source.name): source}
    if not paths:
        raise SpwoodError(f"{source} contains no image ({' '.join(sorted(IMAGE_SUFFIXES))}).")
    dataset = Dataset.from_instances(list(paths), (), Instances.concatenate([]))
    return replace(dataset, paths=tuple(paths.values()))


def _find_unsupported_images(source: Path) -> dict[Path, str]:
    """Return a message for each image in an unsupported format that has no readable copy."""
    files = scan_file_tree(source).files if source.is_dir() else []
    readable_stems = {file.stem for file in files if file.suffix in IMAGE_SUFFIXES}
    return {
        file.path: f"{file.path} is in an unsupported format. Convert it to JPEG, PNG or TIFF."
        for file in files
        if file.suffix in UNSUPPORTED_IMAGE_SUFFIXES and file.stem not in readable_stems
    }


def _read_georeferences(dataset: Dataset, source: Path, purpose: str) -> list[Georeference]:
    """Return those of the images on the map. Warn about the other images, or raise if all are."""
    georeferences, unmapped = [], []
    for path in filter(None, dataset.paths):
        with contextlib.suppress(SpwoodError):  # an unreadable image is reported during detection
            if georeference := read_georeference(path):
                georeferences.append(georeference)
            else:
                unmapped.append(path)
    if not georeferences:
        raise SpwoodError(
            f"{purpose} needs a GeoTIFF or a world file with a CRS, and {source} has none."
        )
    if unmapped:
        logging.getLogger("spwood").warning(
            f"No position on the map, so in no zone and without geometry: {format_list(unmapped)}."
        )
    return georeferences
