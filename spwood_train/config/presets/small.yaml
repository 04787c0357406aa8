# The method adapted to train within minutes on a CPU. docs/method.md gives the reasons.
model:
  backbone: resnet18
  stages: 3
  channels: 64
  tower_depth: 2
  norm: batch
  train_norms: false
  box_coding: offsets
  aligned: true
  refine: true
  min_probability: 0.07
  fine_limit: 12
  level_limits: [56, 112]
data:
  tile: 256
  two_views: false
  unlabelled_tiles: 0
  scale: null
  segmented_points: 500
  fit_hboxes: true
  sampling: labels
  mosaic: true
  class_balance: 0.7
  size_balance: 0.5
  background: 0.45
  random_crops: 0.3
  crop_candidates: 4
  min_visible: 0.6
  rotate: true
  zoom: [0.3, 1.7]
  zoom_sampling: log
  fit_zoom: true
  zoomed_length: [12, 160]
  antialias: true
  labelled_colour: 0.6
  crop_colour: 0.7
  holdout: null
loss:
  axis: 1.0
  watershed: 0
  region: 1.0
  point_centre: 0.05
  point_views: 0
  point_size: region
teacher:
  ema_start: 0.05
  ema_horizon: 0.04
  mine_at: [0.35, 0.65]
  mining_effort: 0.3
  verified_boxes: 20000
  # These have an effect only if data.unlabelled_tiles enables eq. 8.
  burn_in: 0.6
  weight: 0.5
  centerness: 0.5
schedule:
  steps: null
  minutes: 10
  accumulation: 1
  fixed_batch: false
  learning_rate: 1.5e-3
  muon_rate: 6
  backbone_rate: 0.08
  backbone_interval: 8
  head_interval: 2
  gradient_norm: 10
  warm_up: 0.03
  decay: cosine
detection:
  nms_iou: 0.3
  voting: true
  windows: minimal
  pyramid_levels: 3
  pyramid_blur: 0.6
