"""The detector: backbone, feature pyramid, head, box refiner and box coding.

Shapes use B for the batch size and L for the number of locations on all pyramid levels. A box is
(center x, center y, w, h, angle) in input pixels, with x to the right and y down; the angle is in
radians, from the x axis toward the y axis to the side w.

timm and torchvision take about as long to import as torch, so they are imported when a model is
built.
"""
