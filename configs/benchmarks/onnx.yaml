# Whole data sets, so that sorted and unsorted contenders get the same texts.
defaults:
  task: encode
  model: sentence-transformers/all-MiniLM-L6-v2
  batch_size: 32
  batches: 100
  memory: false
  contenders:
    [sorted, "ONNX Runtime, sorted", "ONNX Runtime, sorted, 8 at a time", "ONNX Runtime, one at a time", nested,
     "nested, without Numba"]

workloads:
  - {name: MiniLM paragraphs, data: xquad_en, fields: [context]}
  - {name: MiniLM queries, data: banking77, fields: [text]}
