model: distilbert/distilbert-base-uncased
data: lhoestq/conll2003  # a Hub data set, or a .jsonl, .json or .parquet file
columns: [tokens, ner_tags]  # a list of words, and a list with a tag for each
rows: 5000
held_out: 0.1
max_length: 256
training:  # TrainingArguments
  output_dir: outputs/token_classification
  num_train_epochs: 2
  per_device_train_batch_size: 32
  per_device_eval_batch_size: 64
  learning_rate: 1.0e-4
  logging_steps: 50
