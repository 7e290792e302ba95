version: 1
name: every-kind
model: some/model
steps:
- requests: {}
- idle: 0.0
- eval:
    task: gsm8k
    data: inputs/1/passes.py
- bench: {}
- logprobs: {}
- script:
    path: inputs/1/passes.py
  expect:
    seconds:
      max: 60.0
