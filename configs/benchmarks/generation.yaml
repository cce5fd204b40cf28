# Tokens per second count new tokens. The first contender of a workload is the reference for parity.
defaults:
  task: generate
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: instructions
  fields: [prompt]
  template: chat
  max_length: 1024
  generate: {max_new_tokens: 128}
  rounds: 1
  memory: false
  contenders: [padded, nested, "nested, torch's matmul", "nested, without Numba"]

workloads:
  - name: Chat, batch 16
    batch_size: 16
    batches: 3
    contenders:
      [padded, sorted, "static cache, sorted", generate_batch, nested, "nested, torch's matmul",
       "nested, without Numba", "patched, padded input"]

  - name: Chat, batch 64
    batch_size: 64
    contenders: [padded, generate_batch, nested, "nested, torch's matmul", "nested, without Numba"]

  - name: Chat, 4 beams
    batch_size: 16
    generate: {max_new_tokens: 128, num_beams: 4}

  - name: T5 summaries, 4 beams
    model: google-t5/t5-small
    data: xquad_en
    fields: [context]
    template: "summarize: {}"
    batch_size: 16
    batches: 2
    generate: {max_new_tokens: 128, num_beams: 4}

  - name: Chat, one prompt
    batch_size: 1
    batches: 2
    rounds: 3
    generate: {max_new_tokens: 48}
