name: served
model: some/model
flags: {max-num-seqs: 8}
steps:
  - {name: short, requests: {count: 2, prompt_tokens: [8, 16]}}
  - {idle: 100ms}
  - {bench: {count: 2, rounds: 2}}
  - {script: {path: passes.py, args: [a], server: true}}
gates: {timing: 99%}
