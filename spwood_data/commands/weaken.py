"""`weaken`: save a split with horizontal boxes, points or a mix."""

import functools
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Literal

from spwood_data.errors import SpwoodError
from spwood_data.loading.split_reader import read_split, resolve_image_directories
from spwood_data.sampling.split_io import Split, write_split
from spwood_data.sampling.weak_labels import weaken_labels
from spwood_data.storage.manifest import read_manifest, resolve_stored_path
from spwood_data.storage.output_directory import check_output_directory, reserve_output
from spwood_data.structures.instances import AnnotationType

WeakAnnotationName = Literal["hbox", "point"]
WeakForm = WeakAnnotationName | Sequence[int]
_PURE_MIXES = {"hbox": (0, 1, 0), "point": (0, 0, 1)}
_FORM_ADVICE = 'Give one of `to="hbox"`, `to="point"` and `mix=(1, 1, 1)`.'


def weaken(
    split: Path | str,
    *,
    to: WeakAnnotationName | None = None,
    mix: Sequence[int] | None = None,
    jitter: float = 0,
    seed: int = 0,
    out: Path | str | None = None,
    force: bool = False,
) -> Split:
    """Save a copy of a split whose labels are horizontal boxes, points or a mix.

    Args:
        split: The directory of a split.
        to: The annotation type of every label. Give either this or `mix`.
        mix: The ratio of rotated boxes, horizontal boxes and points within each class.
        jitter: The maximum simulated click error, in percent of the object's extent.
        seed: The seed of the mix and the jitter.
        out: The output directory; by default beside `split`, with a suffix such as "-point".
        force: Replace an earlier split at `out`.
    """
    form = to if mix is None else mix
    if form is None or (to and mix is not None):
        raise SpwoodError(_FORM_ADVICE)
    return weaken_grid([split], [form], jitter=jitter, seed=seed, out=out, force=force)[0]


def weaken_grid(
    splits: Sequence[Path | str],
    forms: Sequence[WeakForm],
    *,
    jitter: float = 0,
    seed: int = 0,
    out: Path | str | None = None,
    force: bool = False,
) -> list[Split]:
    """Save every split in every form, reading each once. The other arguments are `weaken`'s.

    Args:
        forms: Values of `to` and `mix`, such as `["hbox", "point", (1, 1, 1)]`.
        out: With several combinations, the parent of their directories.
    """
    if not 0 <= jitter < 50:
        raise SpwoodError(f"`jitter` is a percentage from 0 to below 50, not {jitter:g}.")
    ratios = {_format_suffix(form, jitter, seed): _parse_form(form) for form in forms}
    paths = {path.resolve(): path for path in map(Path, splits)}.values()
    directories = [path.resolve() if path.name in ("", "..") else path for path in paths]
    manifests = {directory: read_manifest(directory, "split") for directory in directories}
    targets = {
        (directory, suffix): Path(out or directory.parent, f"{directory.name}-{suffix}")
        for directory, suffix in product(directories, ratios)
    }
    if out and len(targets) == 1:
        targets = dict.fromkeys(targets, Path(out))
    if len(set(targets.values())) < len(targets):
        raise SpwoodError("Two of the splits have the same name. Omit `out`.")
    if len(targets) > 1:  # before anything is written
        for target in targets.values():
            check_output_directory(target, "split", force, directories)
    read_once, results = functools.lru_cache(1)(read_split), []
    for (directory, suffix), target in targets.items():
        manifest, ratio = manifests[directory], ratios[suffix]
        weakening = {"from": directory.name, "mix": list(ratio), "jitter": jitter, "seed": seed}
        record = manifest | {"weakened": weakening}
        source = resolve_stored_path(directory, manifest["source"])
        with reserve_output(target, "split", force, [directory]):
            weakened = weaken_labels(read_once(directory), ratio, seed, jitter / 100)
            image_directories = resolve_image_directories(directory, manifest)
            results.append(write_split(target, weakened, source, image_directories, record))
    return results


def _parse_form(form: WeakForm) -> tuple[int, ...]:
    """Return the ratio of rotated boxes, horizontal boxes and points."""
    ratio = _PURE_MIXES.get(form) if isinstance(form, str) else tuple(form)
    if ratio is None:
        raise SpwoodError(f"There is no form '{form}'. {_FORM_ADVICE}")
    if len(ratio) != len(AnnotationType) or min(ratio) < 0 or not 0 < sum(ratio) <= 10**9:
        raise SpwoodError(
            "`mix` must be three integers (rotated boxes, horizontal boxes, points), not negative "
            f"and not all zero, such as `mix=(1, 1, 1)`; not `mix={ratio}`."
        )
    return ratio


def _format_suffix(form: WeakForm, jitter: float, seed: int) -> str:
    suffix = form if isinstance(form, str) else "mix-" + "-".join(map(str, form))
    suffix += f"-jitter{jitter:g}" if jitter else ""
    return suffix + (f"-seed{seed}" if seed and (jitter or not isinstance(form, str)) else "")
