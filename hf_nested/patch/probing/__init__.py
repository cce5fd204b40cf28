"""Finding the strongest mode that is exact for a model."""
