model: HuggingFaceTB/SmolLM2-135M-Instruct  # its tokenizer needs a chat template
dtype: float32
data: databricks/databricks-dolly-15k  # a Hub data set, or a .jsonl, .json, .csv, .tsv or .parquet file
columns: [instruction, response]
rows: 1000
held_out: 0.1
max_length: 1024
lora:  # LoraConfig
  r: 16
  lora_alpha: 32
  target_modules: all-linear
training:  # TrainingArguments
  output_dir: outputs/instruction_tuning
  num_train_epochs: 1
  per_device_train_batch_size: 8
  learning_rate: 2.0e-4
  logging_steps: 10
