"""The training data pipeline: image caching, augmentation, batching and loading."""
