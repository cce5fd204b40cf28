"""The overrides inside a stack: its layers, mixers and linear layers."""
