version: 1
name: probed
build: 0.30.0
steps:
- name: boot
  script:
    path: inputs/1/fails_from_0_33.py
