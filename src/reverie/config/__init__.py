"""Settings: their fields, presets and layers."""
