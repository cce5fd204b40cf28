"""`patch_model`: stock transformers models, run on real tokens only."""

from .install import patch_model, unpatch_model

__all__ = ["patch_model", "unpatch_model"]
