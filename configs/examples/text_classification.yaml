model: sentence-transformers/all-MiniLM-L6-v2
data: mteb/banking77  # a Hub data set, or a .jsonl, .json, .csv, .tsv or .parquet file
columns: [text, label]
rows: 20000
held_out: 0.2
max_length: 256
training:  # TrainingArguments
  output_dir: outputs/text_classification
  num_train_epochs: 4
  per_device_train_batch_size: 32
  per_device_eval_batch_size: 64
  learning_rate: 3.0e-4
  warmup_steps: 20
  logging_steps: 50
