# Offline: random weights of real sizes, and random tokens of the lengths in benchmarks/lengths.json.
defaults:
  device: cuda
  dtype: bfloat16
  rounds: 5
  contenders: [padded, sorted, flattened, "flattened, varlen kernel", nested, "patched, padded input"]

workloads:
  - name: Llama 1B training
    task: train
    model: &llama
      {model_type: llama, vocab_size: 128256, hidden_size: 2048, intermediate_size: 8192, num_hidden_layers: 16,
       num_attention_heads: 32, num_key_value_heads: 8, tie_word_embeddings: true}
    data: instructions
    max_length: 1024
    batch_size: 16
    batches: 8

  - name: BERT-base paragraphs
    task: encode
    model: {model_type: bert}
    data: xquad_en
    batch_size: 128
    batches: 8

  - name: BERT-base queries
    task: encode
    model: {model_type: bert}
    data: banking77
    batch_size: 512
    batches: 6

  - name: Llama 1B, 4-shot scoring
    task: score
    model: *llama
    data: instructions
    shots: 4
    max_length: 2048
    batch_size: 16
    batches: 2
    contenders: [padded, "nested, unshared", nested]

  # A random model never ends a text, so no row finishes early.
  - name: Llama 1B generation
    task: generate
    model: *llama
    data: instructions
    max_length: 1024
    batch_size: 64
    generate: {max_new_tokens: 128}
    rounds: 3
    contenders: [padded, generate_batch, nested, "nested, CUDA graphs"]
