seed: 0
model:
  backbone: resnet18
  stages: 2
  channels: 32
  tower_depth: 1
  norm: batch
  box_coding: offsets
  aligned: true
  refine: true
  level_limits:
  - 56.0
  - 112.0
data:
  tile: 64
  labelled_tiles: 1
  unlabelled_tiles: 0
  scale: 1.0
  object_size: null
  segmented_points: 300
  round_classes:
  - storage-tank
  mosaic: true
  class_balance: 0.7
  rotate: true
  zoom:
  - 0.75
  - 1.33
  shrunk_to: 40.0
  labelled_colour: 0.6
loss:
  thr: 0.2
  omega: 0.2
  angle: 0.2
  overlap: 10.0
  watershed: 0.0
  region: 1.0
  point_centre: 0.05
  point_views: 0.0
  axis: 1.0
  point_size: region
teacher:
  ema_start: 0.05
  ema_horizon: 0.04
  burn_in: 0.6
  filter: mpf
  em_rounds: 30
  em_tolerance: 0.001
  min_score: 0.3
  weight: 0.5
  centerness: 0.5
  box: 0.2
  mine_at:
  - 0.5
  mining_effort: 0.6
schedule:
  steps: 4
  minutes: null
  accumulation: 1
  learning_rate: 0.0015
  muon_rate: 6.0
  backbone_rate: 0.08
  backbone_interval: 4
  weight_decay: 0.05
  gradient_norm: 10.0
  warm_up: 0.03
  decay: cosine
  decay_at:
  - 0.6666666666666666
  - 0.8888888888888888
  validations: 0
detection:
  nms_iou: 0.3
  voting: true
