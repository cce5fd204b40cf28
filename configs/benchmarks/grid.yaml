# Shapes and models that nothing was tuned on. `lengths` are pairs of a length and how often it occurs.
defaults:
  task: encode
  batch_size: 4096  # one batch of all the lengths
  max_length: 4096
  rounds: 3
  memory: false
  contenders: [padded, nested, "patched, padded input"]

workloads:
  - {name: "encode small, 1 × 10", model: &small {model_type: roberta, hidden_size: 256, num_hidden_layers: 4, num_attention_heads: 4, intermediate_size: 1024, max_position_embeddings: 514}, lengths: [[10, 1]], rounds: 1001}
  - {name: "encode small, 1 × 512", model: *small, lengths: [[512, 1]], rounds: 51}
  - {name: "encode small, 256 × 10", model: *small, lengths: [[10, 256]], rounds: 11}
  - {name: "encode small, 4, mild", model: *small, lengths: [[12, 2], [11, 1], [10, 1]], rounds: 501}
  - {name: "encode small, 256, mild", model: *small, lengths: [[30, 64], [27, 64], [25, 64], [22, 64]], rounds: 5}
  - {name: "encode small, 2560, mild", model: *small, lengths: [[30, 640], [27, 640], [25, 640], [22, 640]]}
  - {name: "encode small, 32, extreme", model: *small, lengths: [[512, 1], [10, 31]]}
  - {name: "encode small, 16, mild, compiled", model: *small, lengths: &mild [[100, 4], [90, 4], [80, 4], [70, 4]], rounds: 21, contenders: &compiled [padded, "padded, compiled", nested, "nested, compiled"]}
  - {name: "encode base, 1 × 10", model: &base {model_type: bert}, lengths: [[10, 1]], rounds: 31}
  - {name: "encode base, 2 × 512", model: *base, lengths: [[512, 2]]}
  - {name: "encode base, 16, mild", model: *base, lengths: *mild}
  - {name: "encode base, 16, mild, compiled", model: *base, lengths: *mild, contenders: *compiled}
  - {name: "encode base, 256 × 10", model: *base, lengths: [[10, 256]]}
  - {name: "encode base, 8, extreme", model: *base, lengths: &extreme [[256, 1], [10, 7]]}
  - {name: "encode base, 1 × 10, bf16", model: *base, lengths: [[10, 1]], rounds: 501, dtype: bfloat16}
  - {name: "encode base, 16 × 64, bf16", model: *base, lengths: [[64, 16]], rounds: 31, dtype: bfloat16}
  - {name: "encode base, 16, mild, bf16", model: *base, lengths: *mild, dtype: bfloat16, rounds: 7}
  - {name: "encode base, 8, extreme, bf16", model: *base, lengths: *extreme, dtype: bfloat16}

  - {name: "train small, 1 × 10", task: train, model: &qwen {model_type: qwen3, vocab_size: 8000, hidden_size: 256, intermediate_size: 768, num_hidden_layers: 4, num_attention_heads: 4, num_key_value_heads: 2, head_dim: 64}, lengths: [[10, 1]], rounds: 101}
  - {name: "train small, 1 × 2048", task: train, model: *qwen, lengths: [[2048, 1]]}
  - {name: "train small, 256 × 10", task: train, model: *qwen, lengths: [[10, 256]]}
  - {name: "train small, 16, mild", task: train, model: *qwen, lengths: *mild}
  - {name: "train small, 160, mild", task: train, model: *qwen, lengths: [[100, 40], [90, 40], [80, 40], [70, 40]]}
  - {name: "train small, 16, mild, compiled", task: train, model: *qwen, lengths: *mild, rounds: 11, contenders: *compiled}
  - {name: "train small, 16, mild, bf16", task: train, model: *qwen, lengths: *mild, dtype: bfloat16}
  - {name: "train base, 16, mild", task: train, model: *base, lengths: *mild}
  - {name: "train base, 2 × 512", task: train, model: *base, lengths: [[512, 2]]}
  - {name: "train base, 16, mild, bf16", task: train, model: *base, lengths: *mild, dtype: bfloat16}
  - {name: "train base, 8, extreme", task: train, model: &gpt {model_type: gpt2}, lengths: *extreme}

  - {name: "generate small, 1 × 10", task: generate, model: *qwen, lengths: [[10, 1]], generate: &tokens {max_new_tokens: 32}, rounds: 21}
  - {name: "generate small, 4 × 10", task: generate, model: *qwen, lengths: [[10, 4]], generate: *tokens, rounds: 21}
  - {name: "generate small, 16, mild, compiled", task: generate, model: *qwen, lengths: *mild, generate: *tokens, rounds: 7, contenders: [padded, "static cache, compiled", nested, "patched, static cache, compiled"]}
  - {name: "generate small, 160, mild", task: generate, model: *qwen, lengths: [[100, 40], [90, 40], [80, 40], [70, 40]], generate: *tokens}
  - {name: "generate small, 256 × 10", task: generate, model: *qwen, lengths: [[10, 256]], generate: *tokens}
  - {name: "generate small, 1 × 2048", task: generate, model: *qwen, lengths: [[2048, 1]], generate: *tokens, rounds: 11}
  - {name: "generate base, 8, extreme", task: generate, model: *gpt, lengths: *extreme, generate: *tokens}
  - {name: "generate base, 1 × 10, bf16", task: generate, model: *gpt, lengths: [[10, 1]], generate: *tokens, dtype: bfloat16, rounds: 11}
  - {name: "generate base, 16, mild, bf16", task: generate, model: *gpt, lengths: *mild, generate: *tokens, dtype: bfloat16, rounds: 5}
