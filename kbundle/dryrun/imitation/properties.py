"""What `torch.cuda.get_device_properties` says of a profile."""

import uuid
from dataclasses import dataclass

from kbundle.model.cards import card_of
from kbundle.model.devices import Profile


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
    card = card_of(profile)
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
