"""Training settings: the schema, the presets, validation and loading."""
