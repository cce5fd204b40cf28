"""The `hf-nested` command."""
