"""The overrides of whole models, which choose each batch's route."""
