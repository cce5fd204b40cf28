"""What stands in for the attention mask, and the functions that transformers calls with it."""
