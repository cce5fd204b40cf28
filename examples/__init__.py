"""Short scripts to copy. Each takes a YAML file from configs/examples."""
