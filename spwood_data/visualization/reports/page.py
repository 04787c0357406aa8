"""A self-contained HTML page of tables, charts and images."""

import base64
import contextlib
import io
import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from spwood_data.concurrency import map_in_threads
from spwood_data.images.codecs import encode_image
from spwood_data.images.raster import open_raster
from spwood_data.storage.output_file import HTML_SIGNATURE, write_output_file
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances
from spwood_data.visualization.drawing import draw_instance_crop
from spwood_data.visualization.tables import Table

_CROP_SIDE = 160
_STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws text, so that any script shows
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class CaptionedImage:
    data_uri: str
    caption: str


@dataclass(frozen=True)
class Section:
    title: str
    description: str
    table: Table | None = None
    chart: str | None = None  # a data URI
    images: dict[str, list[CaptionedImage]] = field(default_factory=dict)  # by heading


def write_page(
    path: Path, title: str, lines: Sequence[str], sections: Sequence[Section], *, force: bool
) -> None:
    source = resources.read_text("spwood_data.visualization.reports", "report.html")
    template = jinja2.Template(source, autoescape=True)
    page = template.render(title=title, lines=lines, sections=sections)
    with write_output_file(path, HTML_SIGNATURE, force) as staging:
        staging.write_text(page, encoding="utf-8")


@contextlib.contextmanager
def apply_chart_style() -> Generator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def encode_chart(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _to_data_uri("image/svg+xml", buffer.getvalue())


def render_instance_crops(
    dataset: Dataset,
    objects: Instances,
    captions: Sequence[str],
    references: Instances | None = None,
) -> list[CaptionedImage]:
    """Return a crop of each object, whose image must have a file. Each image is decoded once.

    The `references` in the same image are drawn in white.
    """
    crops: dict[int, CaptionedImage] = {}

    def render_image_crops(image_index: int) -> None:
        path = dataset.paths[image_index]
        assert path
        raster = open_raster(path)
        reference = references and references[references.image_index == image_index]
        for row in np.flatnonzero(objects.image_index == image_index).tolist():
            crop = draw_instance_crop(
                raster, objects[row : row + 1], _CROP_SIDE, reference=reference
            )
            data_uri = _to_data_uri("image/jpeg", encode_image(crop, ".jpg"))
            crops[row] = CaptionedImage(data_uri, captions[row])

    map_in_threads(render_image_crops, np.unique(objects.image_index).tolist())
    return [crops[row] for row in range(len(objects))]


def _to_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
