# The first contender of a workload is the reference for parity.
defaults:
  model: HuggingFaceTB/SmolLM2-135M
  data: gsm8k
  fields: [question, answer]
  max_length: 1024
  batch_size: 8
  rounds: 3
  memory: false
  contenders: [padded, "nested, unshared", nested]

workloads:
  - name: 4-shot scoring
    task: score
    shots: 4

  - name: 8 answers to a long prompt
    task: train
    shots: 2
    answers: 8
    rounds: 2

  - name: Pairs of answers
    task: train
    data: instructions
    fields: [prompt, completion]
    answers: 2
    batches: 2
    rounds: 2

  - name: 4-shot generation
    task: generate
    shots: 4
    batch_size: 16
    generate: {max_new_tokens: 64}
    rounds: 1

  - name: Nothing shared
    task: score
    data: null
    lengths: [[20, 4], [45, 4]]
    rounds: 21
    contenders: ["nested, unshared", nested]
