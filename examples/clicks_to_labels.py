"""From a few clicks to labels, detections and ONNX: python examples/clicks_to_labels.py DIRECTORY

DIRECTORY holds images, and beside some of them points or boxes in any format that spwood reads.
"""

import sys

from spwood_train import complete, export, predict, train


def main(directory, size=1024, **train_kwargs):
    run = train(directory, **train_kwargs).run.folder

    completed = complete(run, force=True)
    print(f"{completed.completion.origin_counts()}; correct them in {completed.folder / 'review'}")

    predicted = predict(run, directory, formats=["coco", "pictures"], force=True)
    print(f"{len(predicted.detections.objects)} detections in {predicted.folder}")
    print(f"The network is in {export(run, size=size, force=True).path}")


if __name__ == "__main__":
    main(sys.argv[1])
