"""The LM head, without a tokens x vocabulary tensor."""
