"""The GPUs that can be described. The harness reads this table too."""

from dataclasses import dataclass

GIB = 1 << 30
GPUS_IN_NODE = 8
GPUS_VARIABLE = "VREPRO_GPUS_IN_NODE"  # set for a server that spans nodes, to the ranks that it has on each
DEFAULT_GPU = "MI355X"


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: str
    pci_device_id: str
    memory_bytes: int
    compute_units: int
    shared_memory_bytes: int  # of one workgroup

    @property
    def market_name(self) -> str:
        return f"AMD Instinct {self.name}"

    @property
    def capability(self) -> tuple[int, int]:
        """HIP's major and minor: 9 and 5 for gfx950."""
        return int(self.architecture[3]), int(self.architecture[4])


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("MI300X", "gfx942", "0x74a1", 192 * GIB, 304, 64 << 10),
        Gpu("MI308X", "gfx942", "0x74a2", 192 * GIB, 80, 64 << 10),
        Gpu("MI325X", "gfx942", "0x74a5", 256 * GIB, 304, 64 << 10),
        Gpu("MI350X", "gfx950", "0x75a0", 288 * GIB, 256, 160 << 10),
        Gpu("MI355X", "gfx950", "0x75a3", 288 * GIB, 256, 160 << 10),
    )
}
