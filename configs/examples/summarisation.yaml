model: google-t5/t5-small
data: EdinburghNLP/xsum  # a Hub data set, or a .jsonl, .json, .csv, .tsv or .parquet file
columns: [document, summary]
rows: 1000
held_out: 0.1
prefix: "summarize: "
max_length: 512
training:  # Seq2SeqTrainingArguments
  output_dir: outputs/summarisation
  num_train_epochs: 1
  per_device_train_batch_size: 8
  per_device_eval_batch_size: 16
  learning_rate: 3.0e-4
  generation_max_length: 64
  logging_steps: 10
