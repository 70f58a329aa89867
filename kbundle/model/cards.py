"""The figures that a dry run reports for a card, to torch, Triton and NVML alike.

The name, capability, SM count and shared memory come from the profile. Memory, cache and clocks are
close to the real card's, with memory rounded down to whole GiB. A card that is not built in takes
those and its links from the typical card of the nearest capability, unless the recipe gives its
memory. A card has NVLink if it comes with NVSwitch. Bridges and direct links do not count.
"""

from enum import IntEnum
from types import SimpleNamespace
from typing import NamedTuple

from kbundle.model.devices import Profile, nearest_typical_card
from kbundle.model.occupancy import most_blocks_per_sm, threads_per_sm


class PeerLink(IntEnum):
    """How two cards in one machine reach each other's memory."""

    NONE = 0
    PCIE = 1
    NVLINK = 2


class Card(NamedTuple):
    memory_gib: int
    l2_mib: int
    clock_mhz: int
    memory_clock_mhz: int
    bus_bits: int
    nvlinks: int = 0
    has_peer_access: bool = True

    @property
    def peer_link(self) -> PeerLink:
        if self.nvlinks:
            return PeerLink.NVLINK
        return PeerLink.PCIE if self.has_peer_access else PeerLink.NONE


_CARDS = {
    "t4": Card(15, 4, 1590, 5001, 256),
    "a100": Card(79, 40, 1410, 1593, 5120, nvlinks=12),
    "a100-40gb": Card(39, 40, 1410, 1215, 5120, nvlinks=12),
    "a100-pcie": Card(79, 40, 1410, 1512, 5120),
    "a100-pcie-40gb": Card(39, 40, 1410, 1215, 5120),
    "a30": Card(24, 24, 1440, 1215, 3072),
    "a10": Card(22, 6, 1695, 6251, 384),
    "a10g": Card(22, 6, 1710, 6251, 384),
    "a40": Card(44, 6, 1740, 7251, 384),
    "rtx3090": Card(24, 6, 1695, 9751, 384, has_peer_access=False),
    "l4": Card(22, 48, 2040, 6251, 192),
    "l40": Card(44, 96, 2490, 9001, 384),
    "l40s": Card(44, 96, 2520, 9001, 384),
    "rtx4090": Card(24, 72, 2520, 10501, 384, has_peer_access=False),
    "h100": Card(79, 50, 1980, 2619, 5120, nvlinks=18),
    "h100-pcie": Card(79, 50, 1755, 1593, 5120),
    "h100-nvl": Card(93, 60, 1785, 2619, 6144),
    "h20": Card(95, 60, 1980, 2619, 6144, nvlinks=18),
    "h200": Card(140, 60, 1980, 3201, 6016, nvlinks=18),
    "gh200": Card(95, 60, 1980, 2619, 6144),
    "gh200-120gb": Card(95, 60, 1980, 2619, 6144),
    "b200": Card(178, 126, 1965, 3996, 7680, nvlinks=18),
    "gb200": Card(185, 129, 2062, 4000, 7936, nvlinks=18),
    "b300": Card(267, 126, 2032, 3996, 7680, nvlinks=18),
    "rtx5090": Card(31, 96, 2407, 14001, 512, has_peer_access=False),
    "rtx-pro-6000": Card(94, 128, 2430, 12481, 512),
    "rtx-pro-6000-workstation": Card(94, 128, 2617, 14001, 512),
    "gb10": Card(120, 24, 2418, 8533, 256, has_peer_access=False),
}


def card_of(profile: Profile) -> Card:
    card = _CARDS.get(profile.id) or _CARDS[nearest_typical_card(profile.sm).id]
    return card._replace(memory_gib=profile.memory_gib or card.memory_gib)


def attributes_of(profile: Profile) -> dict[str, int]:
    """Return the driver's attributes, by the name that follows `CU_DEVICE_ATTRIBUTE_`.

    Any attribute that is not listed is 0, which says that the card lacks the feature.
    """
    card, reserved_shared = card_of(profile), 1024 if profile.sm >= 80 else 0
    return {
        "COMPUTE_CAPABILITY_MAJOR": profile.sm // 10,
        "COMPUTE_CAPABILITY_MINOR": profile.sm % 10,
        "MULTIPROCESSOR_COUNT": profile.sm_count,
        "MAX_THREADS_PER_MULTIPROCESSOR": threads_per_sm(profile.sm),
        "MAX_BLOCKS_PER_MULTIPROCESSOR": most_blocks_per_sm(profile.sm),
        "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": profile.max_shared,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": profile.max_shared + reserved_shared,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": reserved_shared,
        "L2_CACHE_SIZE": card.l2_mib << 20,
        "CLOCK_RATE": card.clock_mhz * 1000,
        "MEMORY_CLOCK_RATE": card.memory_clock_mhz * 1000,
        "GLOBAL_MEMORY_BUS_WIDTH": card.bus_bits,
        "INTEGRATED": int(profile.id == "gb10"),
        "CLUSTER_LAUNCH": int(profile.sm >= 90),
        "TENSOR_MAP_ACCESS_SUPPORTED": int(profile.sm >= 90),
        "MULTICAST_SUPPORTED": int(card.nvlinks > 0 and profile.sm >= 90),
        "WARP_SIZE": 32,
        "MAX_THREADS_PER_BLOCK": 1024,
        "MAX_BLOCK_DIM_X": 1024,
        "MAX_BLOCK_DIM_Y": 1024,
        "MAX_BLOCK_DIM_Z": 64,
        "MAX_GRID_DIM_X": (1 << 31) - 1,
        "MAX_GRID_DIM_Y": 65535,
        "MAX_GRID_DIM_Z": 65535,
        "MAX_REGISTERS_PER_BLOCK": 65536,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": 65536,
        "TOTAL_CONSTANT_MEMORY": 65536,
        "TEXTURE_ALIGNMENT": 512,
        "CONCURRENT_KERNELS": 1,
        "COOPERATIVE_LAUNCH": 1,
        "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED": 1,
        "IPC_EVENT_SUPPORTED": 1,
        "MANAGED_MEMORY": 1,
        "MEMORY_POOLS_SUPPORTED": 1,
        "STREAM_PRIORITIES_SUPPORTED": 1,
        "UNIFIED_ADDRESSING": 1,
        "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": 1,
    }


def torch_properties(profile: Profile) -> SimpleNamespace:
    """Return what `torch.cuda.get_device_properties` would, for the code that replaces it."""
    import uuid  # Slow, and `load` has no use for it.

    attributes = attributes_of(profile)
    return SimpleNamespace(
        name=profile.name,
        gcnArchName=profile.name,
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, profile.name),
        total_memory=card_of(profile).memory_gib << 30,
        **{name: attributes.get(key, 0) for name, key in _TORCH_ATTRIBUTES.items()},
    )


_TORCH_ATTRIBUTES = {
    "major": "COMPUTE_CAPABILITY_MAJOR",
    "minor": "COMPUTE_CAPABILITY_MINOR",
    "multi_processor_count": "MULTIPROCESSOR_COUNT",
    "max_threads_per_multi_processor": "MAX_THREADS_PER_MULTIPROCESSOR",
    "regs_per_multiprocessor": "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "memory_bus_width": "GLOBAL_MEMORY_BUS_WIDTH",
    "is_integrated": "INTEGRATED",
    "is_multi_gpu_board": "MULTI_GPU_BOARD",
    **{
        f"shared_memory_per_{unit}": f"MAX_SHARED_MEMORY_PER_{unit.upper()}"
        for unit in ("block", "block_optin", "multiprocessor")
    },
    **{name: name.upper() for name in ("L2_cache_size", "clock_rate", "memory_clock_rate")},
    **{name: name.upper() for name in ("max_threads_per_block", "warp_size")},
    **{f"pci_{part}_id": f"PCI_{part.upper()}_ID" for part in ("bus", "device", "domain")},
}
