"""`patch_model`: stock transformers models, run on real tokens only."""

from .install import patch_model, unpatch_model
from .report import PatchReport, patch_report

__all__ = ["PatchReport", "patch_model", "patch_report", "unpatch_model"]
