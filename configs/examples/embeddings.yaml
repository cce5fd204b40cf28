model: sentence-transformers/all-MiniLM-L6-v2
data: mteb/banking77  # a Hub data set, or a .jsonl, .json, .csv, .tsv, .parquet or .txt file
columns: [text]
rows: 100000
max_length: 256
batch_size: 128
output: outputs/embeddings.jsonl
