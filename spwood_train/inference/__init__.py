"""Sliding-window inference on scenes of any size, with test-time augmentation."""
