defaults:
  task: encode
  model: sentence-transformers/all-MiniLM-L6-v2
  batch_size: 32
  memory: false
  contenders:
    [padded, "ONNX Runtime, sorted", "ONNX Runtime, sorted, 8 at a time", "ONNX Runtime, one at a time", nested]

workloads:
  - {name: MiniLM paragraphs, data: xquad_en, fields: [context], batches: 3}
  - {name: MiniLM queries, data: banking77, fields: [text], batches: 16}
