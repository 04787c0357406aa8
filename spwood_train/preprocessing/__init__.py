"""What is inferred from the labels before training: point regions, round classes and scale."""
