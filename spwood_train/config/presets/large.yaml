# Overrides of `small`: the same recipe with a larger network, batch and schedule, for a GPU.
model:
  backbone: resnet50
  channels: 128
  tower_depth: 3
  level_limits: [56, 112, 224]
data:
  tile: 512
  labelled_tiles: 4
  segmented_points: 20000
  zoomed_length: [12, 400]
teacher:
  mining_effort: 0.6
schedule:
  steps: 24000
  minutes: null
  learning_rate: 7.5e-4
