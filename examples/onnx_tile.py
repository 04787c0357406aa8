# Detect objects in one 8-bit RGB tile without spwood: python onnx_tile.py MODEL.onnx IMAGE
import json, sys, cv2, numpy as np, onnxruntime  # noqa: E401, I001  # fmt: skip


def compute_ious(box, rows):  # a row is x, y, w, h, degrees, score and class index
    near = np.flatnonzero(abs(rows - box)[:, :2].max(1) < (rows + box)[:, 2:4].sum(1) / 2)
    own, *others = (cv2.boxPoints((r[:2] - box[:2], r[2:4], r[4])) for r in (box, *rows[near]))
    areas = np.bincount(near, [cv2.intersectConvexConvex(own, o)[0] for o in others], len(rows))
    return areas / (box[2] * box[3] + rows[:, 2] * rows[:, 3] - areas)


def apply_nms(rows, max_iou):
    kept = np.zeros((0, 7))
    for row in sorted((row for row in rows if row[5] > 0), key=lambda row: -row[5]):
        kept = kept if any(compute_ious(row, kept) > max_iou) else np.vstack([kept, row])
    return kept


def fuse_boxes(boxes, scores, scale, index):  # NMS and voting, for one class on one level
    units = [1 / scale] * 4 + [0 if meta["round"][index] else 180 / np.pi]
    rows = np.insert(np.c_[boxes * units, scores[:, index]], 6, index, 1)[scores[:, index] > 0]
    for box in (kept := apply_nms(rows, meta["nms_iou"]))[: None if meta["voting"] else 0]:
        ious, turn = compute_ious(box, rows), np.round((rows[:, 4:5] - box[4]) / 90)
        votes = np.where(turn % 2, rows[:, [0, 1, 3, 2, 4]], rows[:, :5]) - turn * [0, 0, 0, 0, 90]
        weights = rows[:, 5] ** 2 * ious * (ious > 0.3)
        box[:6] = *np.average(votes, 0, weights), rows[weights > 0, 5].max()
    return apply_nms(kept, meta["nms_iou"])


def compute_weights(box):  # how well each level of the image pyramid suits the box's length
    lengths = np.log(max(box[2:4]) * scales)
    rising, falling = (np.interp(lengths, np.log(x), [0, 1]) for x in ([32, 80], [160, 226]))
    return np.r_[1, rising[1:]] * np.r_[1 - falling[:-1], 1]


session, image = onnxruntime.InferenceSession(sys.argv[1]), cv2.imread(sys.argv[2])[..., ::-1]
meta = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
scales, results = np.array([s for s in meta["level_scales"] if s * min(image.shape[:2]) >= 32]), []
copies = [cv2.resize(image, None, None, s, s, cv2.INTER_AREA if s < 1 else 1) for s in scales]
copies[1:] = [cv2.GaussianBlur(c, (0, 0), meta.get("pyramid_blur") or 1e-3) for c in copies[1:]]
outputs = [session.run(["boxes", "scores"], {"pixels": pixels[None]}) for pixels in copies]
for index, threshold in enumerate(meta["score_thresholds"]):
    levels = [fuse_boxes(b, s, k, index) for ((b,), (s,)), k in zip(outputs, scales, strict=True)]
    rows = [[*r[:5], r[5] * compute_weights(r)[n], index] for n, v in enumerate(levels) for r in v]
    for box in apply_nms(np.array(rows), meta["nms_iou"]):  # average its score over the levels
        best = [max([(0.4, 0), *zip(compute_ious(box, v), v[:, 5], strict=True)]) for v in levels]
        box[5] = np.average([score for _, score in best], weights=compute_weights(box))
        results += [box] if box[5] >= threshold and min(box[:2]) >= -1 else []
for *box, score, index in apply_nms(results, 0.5):  # one class for each object
    print(meta["classes"][int(index)], score, *cv2.boxPoints((box[:2], box[2:4], box[4])).flat)
