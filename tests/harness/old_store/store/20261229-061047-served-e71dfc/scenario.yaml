version: 1
name: served
model: some/model
build: /checkout
flags:
  max-num-seqs: 8
steps:
- name: short
  requests:
    count: 2
    prompt_tokens:
      min: 8
      max: 16
- idle: 0.1
- bench:
    count: 2
    rounds: 2
- script:
    path: inputs/1/passes.py
    args:
    - a
    server: true
gates:
  timing: 0.99
