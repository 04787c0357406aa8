"""The verifier: a linear classifier on frozen features, which checks the teacher's detections.

The teacher overfits the few labeled scenes, and would confirm its own errors. Features that
were pretrained on far more images, and never tuned, make other errors.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from spwood_data.geometry.boxes import compute_enclosing_boxes
from spwood_data.structures.instances import AnnotationType, Instances
from spwood_train.data.training_set import TrainingSet

_POSITIVE_FRACTION = 0.4  # of the samples; the others are random background
_CLASS_BALANCE = 0.7
_CENTER_SIGMA, _LOG_SIZE_SIGMA, _ANGLE_SIGMA = 0.06, 0.12, 0.06  # widths, log pixels, radians
_MAX_SQUARE_ASPECT_RATIO = 1.3
_L2_PENALTY = 50.0  # beside the sum of the samples' losses

# Maps (N,) image indices and (N, 5) boxes in resized pixels to (N, D) features.
type Encoder = Callable[[np.ndarray, np.ndarray], Tensor]


class Verifier:
    """A logistic regression of jittered labels against background.

    Random crops seldom hold an object, but are mostly empty ground. Against them alone, any
    structure would pass, so the teacher's weak detections are background too.

    Args:
        encoder: Computes the features.
        training_set: With its given labels only, at least one of which has a size.
        sample_count: The number of labels and random crops to fit to.
        seed: Determines those crops.
    """

    def __init__(
        self, encoder: Encoder, training_set: TrainingSet, sample_count: int, seed: int
    ) -> None:
        self.encoder, rng = encoder, np.random.default_rng(seed)
        image_indices, boxes, self.classes = _sample_boxes(training_set, sample_count, rng)
        self.features = encoder(image_indices, boxes)
        self.background_index = len(training_set.dataset.classes)

    def compute_probabilities(self, detections: Instances, clutter: Instances) -> np.ndarray:
        """Return the probability that each of the `detections` is of its class.

        Args:
            detections: In resized pixels.
            clutter: Likewise. The regression is fitted with these as additional background.
        """
        samples = torch.cat([self.features, self._encode_boxes(clutter)])
        classes = np.append(self.classes, np.full(len(clutter), self.background_index))
        mean, std = samples.mean(0), samples.std(0, correction=0).clamp(min=1e-6)
        output_count = self.background_index + 1
        weight, bias = fit_logistic_regression((samples - mean) / std, classes, output_count)
        logits = (self._encode_boxes(detections) - mean) / std @ weight + bias
        return logits.softmax(1).numpy()[np.arange(len(detections)), detections.class_index]

    def _encode_boxes(self, boxes: Instances) -> Tensor:
        if not len(boxes):
            return self.features[:0]
        return self.encoder(boxes.image_index, compute_enclosing_boxes(boxes.corners))


def _sample_boxes(
    training_set: TrainingSet, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return image indices, (count, 5) boxes and class indices. The last class is background."""
    dataset, images = training_set.dataset, training_set.image_cache
    labels = dataset.objects
    weights = np.bincount(labels.class_index)[labels.class_index] ** -_CLASS_BALANCE
    weights *= training_set.boxes[:, 2] > 0
    rows = rng.choice(len(labels), count, p=weights / weights.sum())
    labels, boxes = labels[rows], training_set.boxes[rows]
    shifts = rng.normal(0, _CENTER_SIGMA, (count, 2)) * boxes[:, 3:4]
    boxes[:, :2] += shifts
    boxes[:, 2:4] *= np.exp(rng.normal(0, _LOG_SIZE_SIGMA, (count, 1)))
    is_square = boxes[:, 2] < _MAX_SQUARE_ASPECT_RATIO * boxes[:, 3]
    quarter_turns = rng.integers(4, size=count) * np.where(is_square, 1, 2)
    boxes[:, 4] += quarter_turns * math.pi / 2 + rng.normal(0, _ANGLE_SIGMA, count)

    # Background takes the labels' sizes, so that blur does not reveal the class.
    is_background = np.arange(count) >= math.ceil(_POSITIVE_FRACTION * count)
    background_images = rng.integers(len(dataset.names), size=is_background.sum())
    sizes = np.reshape(
        [images[index].shape[1::-1] for index in background_images.tolist()], (-1, 2)
    )
    labels.image_index[is_background] = background_images
    labels.class_index[is_background] = len(dataset.classes)
    boxes[is_background, :2] = rng.random(sizes.shape) * sizes
    has_no_angle = is_background | (labels.annotation_type == AnnotationType.HBOX)
    boxes[has_no_angle, 4] = rng.uniform(0, math.tau, has_no_angle.sum())
    return labels.image_index, boxes, labels.class_index


def fit_logistic_regression(
    features: Tensor, classes: np.ndarray, class_count: int
) -> tuple[Tensor, Tensor]:
    """Return the (D, classes) weight and the bias that minimize the penalized cross entropy."""
    weight = torch.zeros(features.shape[1], class_count, requires_grad=True)
    bias, targets = torch.zeros(class_count, requires_grad=True), torch.tensor(classes).long()
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        penalty = _L2_PENALTY * weight.square().sum() / len(features)
        loss = cross_entropy(features @ weight + bias, targets) + penalty
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    return weight.detach(), bias.detach()
