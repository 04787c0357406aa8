# The published method: ResNet-50, 1024 px tiles, 180,000 steps.
# These are the defaults in spwood_train/config/schema.py, so nothing changes here.
