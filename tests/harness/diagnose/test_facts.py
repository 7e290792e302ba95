from tests.harness.diagnose import logs
from tests.harness.diagnose.logs import API, CORE, logged, worker
from vrepro.diagnose import diagnose_bytes


def facts(*parts):
    return diagnose_bytes("".join(parts).encode()).facts


def said(process, text):
    return logged(process, "INFO", text)


def test_the_cache_is_the_smallest_over_ranks():
    found = facts(
        *(
            said(worker(rank), f"Available KV cache memory: {gib} GiB")
            for rank, gib in enumerate((9.5, 8.25, 9))
        ),
        said(CORE, "CPU KV cache size: 1,200,300 tokens, Maximum concurrency for 8 tokens per request: 2x"),
        said(API, "A user wrote: GPU KV cache size: 5 tokens"),
    )
    assert (found.kv_cache_gib, found.kv_cache_tokens) == (8.25, 1_200_300)


def test_the_size_after_warm_up_replaces_the_estimate():
    found = facts(
        said(worker(0), "Available KV cache memory: 100.00 GiB"),
        said(worker(0), "Extended KV cache to 900 blocks (131.50 GiB)."),
        said(worker(1), "Extended KV cache to 900 blocks (131.25 GiB)."),
    )
    assert found.kv_cache_gib == 131.25


def test_faults_are_counted_by_rank_where_the_log_says():
    folded = logs.FAULT.replace("\n", " [repeated 6x across cluster]\n")
    found = facts(logs.FAULT, worker(3), logs.FAULT, folded)
    assert (found.memory_faults, found.memory_faults_by_rank) == (8, {"3": 1, "unknown": 7})


def test_a_fault_that_the_runtime_repeats_counts_once():
    error = "RuntimeError: HIP error: an illegal memory access was encountered"
    assert facts(logs.in_worker(error) * 3, logs.in_core(error)).memory_faults_by_rank == {"1": 1}


def test_graphs_are_counted_by_mode():
    bar = "\rCapturing CUDA graphs ({}):  50%|##  | {}/8 [00:01<00:01]".format
    found = facts(bar("mixed, PIECEWISE", 2), bar("mixed, PIECEWISE", 8), "\n", bar("decode, FULL", 3) * 2)
    assert found.graphs == {"piecewise": 8, "full": 3}


def test_backends_and_versions():
    table = "  layer | count | backend | modules\n  attention | 2 | SPARSE | a\n  attention | 2 | INDEXER | b"
    found = facts(
        logs.BOOT,
        "RCCL version : 2.27.7-HEAD\n",
        said(CORE, "Using FA MLA prefill backend."),
        said(CORE, f"Backends selected for X (m):\n{table}"),
    )
    assert found.backends == {"attention": "SPARSE, INDEXER", "mla_prefill": "FA"}
    assert found.versions == {"vllm": "0.31.0", "rccl": "2.27.7-HEAD"}


def test_pids_map_to_global_ranks():
    found = facts(
        said("(Worker pid=13) ", "world_size=4 rank=2 local_rank=2"),
        said("(Worker_PP0_TP1 pid=11) ", "hello"),
        said("(Worker_PP1_TP1 pid=12) ", "hello"),
    )
    assert found.process_ranks == {11: 1, 12: 3, 13: 2}


def test_an_moe_backend_is_not_taken_for_attention():
    log = b"INFO 01-02 03:04:05 [unquantized.py:1] Using AiterExperts MoE backend\n"
    assert diagnose_bytes(log).facts.backends == {"moe": "AiterExperts"}
