"""The optimizers (AdamW and Muon), their parameter groups, and the training schedules."""
