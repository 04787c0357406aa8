"""The peers' side of the benchmarks: python peers.py JOB ARGUMENTS, one process a job."""

import contextlib
import io
import json
import math
import os
import sys
import tempfile
from pathlib import Path


def run_devkit_eval(detections, labels):
    from dotadevkit.evaluate import task1

    with tempfile.NamedTemporaryFile("w") as listing, contextlib.redirect_stdout(io.StringIO()):
        listing.write("\n".join(path.stem for path in Path(labels).iterdir()))
        listing.flush()
        aps = [
            task1.voc_eval(
                f"{detections}/Task1_{{}}.txt",
                f"{labels}/{{}}.txt",
                listing.name,
                path.stem.removeprefix("Task1_"),
                use_07_metric=True,
            )[2]
            for path in Path(detections).glob("Task1_*.txt")
        ]
    print(f"mAP {100 * sum(aps) / len(aps):.1f}")


def run_devkit_tile(scenes, output_directory):
    from dotadevkit.ops import DataSplitter

    DataSplitter(
        scenes, output_directory, subsize=1024, gap=200, num_process=os.cpu_count()
    ).splitdata(1)


def run_devkit_merge(detections, output_directory):
    from dotadevkit.ops import mergebypoly

    mergebypoly(detections, output_directory, os.cpu_count(), 0.1)


def run_hotcoco_eval(detections, labels):
    """Compute only AP50, on one area range, which is the minimum work for hotcoco."""
    import hotcoco

    def create_annotation(words, image, label):
        x1, y1, x2, y2, x3, y3, _, _ = map(float, words)
        w, h = math.hypot(x2 - x1, y2 - y1), math.hypot(x3 - x2, y3 - y2)
        cx, cy, angle = (x1 + x3) / 2, (y1 + y3) / 2, math.atan2(y2 - y1, x2 - x1)
        shape = {"obb": [cx, cy, w, h, angle], "bbox": [cx, cy, w, h], "area": w * h}
        return {"image_id": image, "category_id": label, **shape}

    files = sorted(Path(detections).glob("Task1_*.txt"))
    classes = {path.stem.removeprefix("Task1_"): n for n, path in enumerate(files, 1)}
    images = {path.stem: n for n, path in enumerate(Path(labels).iterdir(), 1)}
    objects = [
        create_annotation(row[:8], image, classes[row[8]])
        for name, image in images.items()
        for row in map(str.split, Path(labels, f"{name}.txt").read_text().splitlines())
        if len(row) > 8
    ]
    results = [
        create_annotation(row[2:], images[row[0]], label) | {"score": float(row[1])}
        for label, path in enumerate(files, 1)
        for row in map(str.split, path.read_text().splitlines())
    ]
    truth = hotcoco.COCO(
        {
            "images": [{"id": n, "width": 20_000, "height": 20_000} for n in images.values()],
            "categories": [{"id": n, "name": name} for name, n in classes.items()],
            "annotations": [row | {"id": n, "iscrowd": 0} for n, row in enumerate(objects, 1)],
        }
    )
    evaluator = hotcoco.COCOeval(truth, truth.loadRes(results), "obb")
    evaluator.params.iouThrs, evaluator.params.maxDets = [0.5], [100_000]
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 1e10]], ["all"]
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"]
    print(f"mAP {100 * precision[precision >= 0].mean():.1f}")


def run_ultralytics_predict(model_file, windows_file, output_file):
    """Predict on each window of each image. The windows' boxes are not merged, as spwood's are."""
    import cv2
    import torch
    from ultralytics import YOLO

    model, job = YOLO(model_file), json.loads(Path(windows_file).read_text())
    # Ultralytics would leave one core unused.
    model.add_callback("on_predict_start", lambda _: torch.set_num_threads(job["threads"]))
    with Path(output_file).open("w") as output:
        for path, windows in job["windows"].items():
            image = cv2.imread(path)
            for left, top, right, bottom in windows:
                sides = bottom - top, right - left
                size = [32 * math.ceil(side * job["scale"] / 32) for side in sides]
                (result,) = model(
                    image[top:bottom, left:right], imgsz=size, device="cpu", verbose=False
                )
                output.writelines(
                    f"{path} {left} {top} {row}\n" for row in result.obb.data.tolist()
                )


if __name__ == "__main__":
    jobs = (
        run_devkit_eval,
        run_devkit_tile,
        run_devkit_merge,
        run_hotcoco_eval,
        run_ultralytics_predict,
    )
    {job.__name__: job for job in jobs}[f"run_{sys.argv[1]}"](*sys.argv[2:])
