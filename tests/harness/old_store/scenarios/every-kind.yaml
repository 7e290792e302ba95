name: every-kind
model: some/model
steps:
  - {requests: {}}
  - {idle: 0}
  - {eval: {task: gsm8k, data: passes.py}}
  - {bench: {}}
  - {logprobs: {}}
  - {script: passes.py, expect: {seconds: {max: 60}}}
