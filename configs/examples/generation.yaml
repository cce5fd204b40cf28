model: HuggingFaceTB/SmolLM2-135M-Instruct  # its tokenizer needs a chat template
dtype: float32
data: databricks/databricks-dolly-15k  # a Hub data set, or a .jsonl, .json, .csv, .tsv or .parquet file
columns: [instruction]
rows: 64
batch_size: 32
generate:  # arguments of generate()
  max_new_tokens: 128
  do_sample: false
output: outputs/generation.jsonl
