# One short workload for each checkpoint in docs/models.md. The first contender is the reference for parity.
defaults:
  task: encode
  data: xquad_en
  fields: [context]
  batch_size: 16
  rounds: 3
  memory: false
  contenders: [padded, nested, "nested, torch's matmul", "patched, padded input"]

workloads:
  - {name: t5-small, model: google-t5/t5-small, task: train, data: instructions, fields: [prompt, completion],
     batch_size: 8, max_length: 256}
  - {name: flan-t5-small, model: google/flan-t5-small, task: train, data: instructions, fields: [prompt, completion],
     batch_size: 8, max_length: 256}
  - {name: all-mpnet-base-v2 paragraphs, model: sentence-transformers/all-mpnet-base-v2, max_length: 384}
  - {name: all-mpnet-base-v2 queries, model: sentence-transformers/all-mpnet-base-v2, data: banking77, fields: [text],
     batch_size: 32, batches: 3}
  - {name: ModernBERT-base, model: answerdotai/ModernBERT-base, batch_size: 8}
  - {name: roberta-base, model: FacebookAI/roberta-base, batch_size: 8}
  - {name: bert-base-NER, model: dslim/bert-base-NER, data: banking77, fields: [text], batch_size: 32, batches: 3}
  - {name: distilbert-base-cased-distilled-squad, model: distilbert/distilbert-base-cased-distilled-squad}
