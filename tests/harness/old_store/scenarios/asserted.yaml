name: asserted
steps: [{script: asserted.py}]
