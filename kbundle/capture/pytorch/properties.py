"""What `torch.cuda.get_device_properties` says of a profile.

The name, capability, SM count and shared memory are the profile's. Memory, cache and clocks are
near the card's, and an unknown card takes those of the typical one for its capability.
"""

import uuid
from dataclasses import dataclass
from typing import NamedTuple

from kbundle.model.devices import BUILT_IN, Profile


class _Card(NamedTuple):
    memory_gib: int
    l2_mib: int
    clock_mhz: int
    memory_clock_mhz: int
    bus_bits: int


_CARDS = {
    "t4": _Card(15, 4, 1590, 5001, 256),
    "a100": _Card(79, 40, 1410, 1593, 5120),
    "a30": _Card(24, 24, 1440, 1215, 3072),
    "a10": _Card(22, 6, 1695, 6251, 384),
    "a10g": _Card(22, 6, 1710, 6251, 384),
    "a40": _Card(44, 6, 1740, 7251, 384),
    "rtx3090": _Card(24, 6, 1695, 9751, 384),
    "l4": _Card(22, 48, 2040, 6251, 192),
    "l40": _Card(44, 96, 2490, 9001, 384),
    "l40s": _Card(44, 96, 2520, 9001, 384),
    "rtx4090": _Card(24, 72, 2520, 10501, 384),
    "h100": _Card(79, 50, 1980, 2619, 5120),
    "h100-pcie": _Card(79, 50, 1755, 1593, 5120),
    "h200": _Card(140, 60, 1980, 3201, 6016),
    "b200": _Card(178, 126, 1965, 3996, 7680),
    "rtx5090": _Card(31, 96, 2407, 14001, 512),
    "gb10": _Card(120, 24, 2418, 8533, 256),
}


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    gcnArchName: str
    major: int
    minor: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    shared_memory_per_block_optin: int
    shared_memory_per_multiprocessor: int
    total_memory: int
    L2_cache_size: int
    clock_rate: int
    memory_clock_rate: int
    memory_bus_width: int
    is_integrated: int
    uuid: uuid.UUID
    shared_memory_per_block: int = 48 * 1024
    regs_per_multiprocessor: int = 65536
    max_threads_per_block: int = 1024
    warp_size: int = 32
    is_multi_gpu_board: int = 0
    pci_bus_id: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0


def properties_of(profile: Profile) -> DeviceProperties:
    nearest = min(_CARDS, key=lambda name: abs(BUILT_IN[name].sm - profile.sm))
    card = _CARDS.get(profile.id, _CARDS[nearest])
    reserved_shared = 1024 if profile.sm >= 80 else 0
    return DeviceProperties(
        name=profile.name,
        gcnArchName=profile.name,
        major=profile.sm // 10,
        minor=profile.sm % 10,
        multi_processor_count=profile.sm_count,
        max_threads_per_multi_processor=profile.threads_per_sm,
        shared_memory_per_block_optin=profile.max_shared,
        shared_memory_per_multiprocessor=profile.max_shared + reserved_shared,
        total_memory=card.memory_gib << 30,
        L2_cache_size=card.l2_mib << 20,
        clock_rate=card.clock_mhz * 1000,
        memory_clock_rate=card.memory_clock_mhz * 1000,
        memory_bus_width=card.bus_bits,
        is_integrated=int(profile.id == "gb10"),
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, profile.name),
    )
