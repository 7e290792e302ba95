"""Makes torch's matrix products round a row the same in any batch, with vLLM's kernels for that.

`VLLM_BATCH_INVARIANT=1` would too, but it also changes the backends under test.
"""

import torch
from vllm.model_executor.determinism import batch_invariant


class Extension:
    """vLLM imports a worker's extension before it builds the worker, which is all that this needs."""


# vLLM would ask a compiled op, which a described GPU lacks.
_shared_bytes = torch.cuda.get_device_properties().shared_memory_per_block_optin
batch_invariant.get_max_shared_memory_bytes = lambda: _shared_bytes
batch_invariant.enable_batch_invariant_mode()
