name: probed
steps: [{name: boot, script: fails_from_0_33.py}]
