# Bugs of the shipped scenarios that the pinned release still has. Yours go in ./known-bugs.yaml.
bugs:
  - scenario: moe-metadata-device
    title: "AssertionError: init_aiter_topK_meta_data makes a tensor on cuda"
    about: The fused shared expert's top-k table is made on "cuda", whatever the model's device.
    links: [https://github.com/vllm-project/vllm/pull/31729]
