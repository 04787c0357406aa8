"""Geometric, color and mosaic augmentation."""
