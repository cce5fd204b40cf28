# The first contender of a workload is the reference for parity.
defaults:
  task: encode
  model: sentence-transformers/all-MiniLM-L6-v2
  batch_size: 32
  rounds: 5
  contenders:
    [padded, sorted, one at a time, flattened, nested, "nested, torch's matmul", "nested, without Numba",
     "patched, padded input"]

workloads:
  - name: SmolLM2 training
    task: train
    model: HuggingFaceTB/SmolLM2-135M
    data: instructions
    fields: [prompt, completion]
    max_length: 1024
    batch_size: 8
    batches: 4
    rounds: 1
    contenders:
      [padded, sorted, one at a time, flattened, TRL padding-free, nested, "nested, torch's matmul",
       "nested, without Numba", "patched, padded input"]

  - name: MiniLM paragraphs
    data: xquad_en
    fields: [context]
    batches: 4
    rounds: 3

  - name: MiniLM queries
    data: banking77
    fields: [text]
    batches: 24
    rounds: 3

  - name: RoBERTa training
    task: train
    model: FacebookAI/roberta-base
    data: xquad_en
    fields: [context]
    batch_size: 8
    batches: 2
    rounds: 3
    memory: false
    contenders: &base [padded, sorted, one at a time, nested, "nested, torch's matmul", "nested, without Numba"]

  - name: RoBERTa paragraphs
    model: FacebookAI/roberta-base
    data: xquad_en
    fields: [context]
    batch_size: 16
    batches: 2
    rounds: 3
    memory: false
    contenders: *base

  - name: MiniLM, no padding
    lengths: [[64, 32]]
    rounds: 41
    contenders: &overhead [padded, nested, "patched, padded input"]

  - name: MiniLM, one short text
    lengths: [[12, 1]]
    rounds: 2001
    contenders: *overhead

  - name: SmolLM2 training, no padding
    task: train
    model: HuggingFaceTB/SmolLM2-135M
    lengths: [[64, 8]]
    rounds: 7
    contenders: *overhead

  - name: Memory, 4096 + 255 × 16
    task: train
    model: &long
      {model_type: llama, vocab_size: 49152, hidden_size: 576, intermediate_size: 1536, num_hidden_layers: 4,
       num_attention_heads: 9, num_key_value_heads: 3, max_position_embeddings: 4096}
    lengths: [[4096, 1], [16, 255]]
    max_length: 4096
    batch_size: 256
    rounds: 1
    contenders: [nested]

  - name: Memory, split evenly
    task: train
    model: *long
    lengths: [[32, 240], [31, 16]]
    batch_size: 256
    rounds: 1
    contenders: [nested]
