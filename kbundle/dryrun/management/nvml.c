/* NVML for a dry run: idle GPUs with no sensors, as KBUNDLE_DRY_GPUS describes them.
 *
 * torch does not install nvml.h, so the types are declared here, from NVIDIA's reference. A call
 * that succeeds has written all of its outputs. */

#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

typedef enum {
    SUCCESS = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    FUNCTION_NOT_FOUND = 13,
    ARGUMENT_VERSION_MISMATCH = 25,
} Status;

typedef enum { CLOCK_GRAPHICS, CLOCK_SM, CLOCK_MEMORY, CLOCK_VIDEO } Clock;

/* Callers take it for an opaque pointer. It is the GPU's index plus one, so it is never null. */
typedef uintptr_t Device;

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} PciInfo;

typedef struct {
    unsigned long long total, free, used;
} Memory;

typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} MemoryV2;

typedef struct {
    unsigned gpu, memory;
} Utilization;

typedef struct {
    unsigned char cluster[16];
    Status status;
    unsigned clique, state;
} Fabric;

static struct {
    char driver[16], name[96];
    unsigned cuda, count, nvlinks, has_peer_access;
    unsigned sm, memory_mib, clock_mhz, memory_clock_mhz, bus_bits;
} gpus;

static int described;
static atomic_int users;

__attribute__((constructor)) static void read_description(void) {
    const char *text = getenv("KBUNDLE_DRY_GPUS");
    described = text && sscanf(text, "%15s %u %u %u %u %u %u %u %u %u %95[^\n]", gpus.driver,
                               &gpus.cuda, &gpus.count, &gpus.nvlinks, &gpus.has_peer_access,
                               &gpus.sm, &gpus.memory_mib, &gpus.clock_mhz, &gpus.memory_clock_mhz,
                               &gpus.bus_bits, gpus.name) == 11;
}

#define REQUIRE(valid) \
    do { \
        if (!users) return UNINITIALIZED; \
        if (!(valid)) return INVALID_ARGUMENT; \
    } while (0)

/* Another version of an entry point, which differs in nothing that matters here. */
#define ALIAS(name, original) extern __typeof__(original) name __attribute__((alias(#original)))

static int exists(Device device) { return device >= 1 && device <= gpus.count; }

static Status copy_text(char *to, unsigned size, const char *text) {
    if (strlen(text) >= size) return INSUFFICIENT_SIZE;
    strcpy(to, text);
    return SUCCESS;
}

Status nvmlInitWithFlags(unsigned flags) {
    if (!described) return DRIVER_NOT_LOADED;
    users++;
    return SUCCESS;
}

Status nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
ALIAS(nvmlInit, nvmlInit_v2);

Status nvmlShutdown(void) {
    int before = users;
    while (before && !atomic_compare_exchange_weak(&users, &before, before - 1)) {}
    return before ? SUCCESS : UNINITIALIZED;
}

const char *nvmlErrorString(Status status) {
    switch (status) {
    case SUCCESS: return "Success";
    case UNINITIALIZED: return "Uninitialized";
    case INVALID_ARGUMENT: return "Invalid Argument";
    case NOT_SUPPORTED: return "Not Supported";
    case NOT_FOUND: return "Not Found";
    case INSUFFICIENT_SIZE: return "Insufficient Size";
    case DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case FUNCTION_NOT_FOUND: return "Function Not Found";
    case ARGUMENT_VERSION_MISMATCH: return "Argument Version Mismatch";
    }
    return "Unknown Error";
}

Status nvmlSystemGetDriverVersion(char *version, unsigned size) {
    REQUIRE(version);
    return copy_text(version, size, gpus.driver);
}

Status nvmlSystemGetNVMLVersion(char *version, unsigned size) {
    if (!version) return INVALID_ARGUMENT;
    char text[32];
    snprintf(text, sizeof text, "%u.%s", gpus.cuda / 1000, gpus.driver);
    return described ? copy_text(version, size, text) : DRIVER_NOT_LOADED;
}

Status nvmlSystemGetCudaDriverVersion_v2(int *version) {
    if (!version) return INVALID_ARGUMENT;
    *version = gpus.cuda;
    return described ? SUCCESS : DRIVER_NOT_LOADED;
}
ALIAS(nvmlSystemGetCudaDriverVersion, nvmlSystemGetCudaDriverVersion_v2);

/* Confidential computing is off. The three numbers are its environment, state and tools' mode. */
Status nvmlSystemGetConfComputeState(unsigned state[3]) {
    REQUIRE(state);
    memset(state, 0, 3 * sizeof *state);
    return SUCCESS;
}

/* Callers then ask for the state instead, as they must of older GPUs. */
Status nvmlSystemGetConfComputeSettings(void *settings) {
    REQUIRE(settings);
    return NOT_SUPPORTED;
}

Status nvmlDeviceGetCount_v2(unsigned *count) {
    REQUIRE(count);
    *count = gpus.count;
    return SUCCESS;
}
ALIAS(nvmlDeviceGetCount, nvmlDeviceGetCount_v2);

Status nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    REQUIRE(index < gpus.count && device);
    *device = index + 1;
    return SUCCESS;
}
ALIAS(nvmlDeviceGetHandleByIndex, nvmlDeviceGetHandleByIndex_v2);

Status nvmlDeviceGetUUID(Device device, char *uuid, unsigned size) {
    REQUIRE(exists(device) && uuid);
    char text[48]; /* "kbundle-dry-run" in ASCII, and the index. */
    snprintf(text, sizeof text, "GPU-6b62756e-646c-652d-6472-792d72756e%02x", (unsigned)device - 1);
    return copy_text(uuid, size, text);
}

Status nvmlDeviceGetHandleByUUID(const char *uuid, Device *device) {
    REQUIRE(uuid && device);
    for (Device each = 1; exists(each); each++) {
        char own[48];
        if (nvmlDeviceGetUUID(each, own, sizeof own) == SUCCESS && !strcasecmp(own, uuid)) {
            *device = each;
            return SUCCESS;
        }
    }
    return NOT_FOUND;
}

static Status describe_bus(unsigned bus, PciInfo *pci) {
    *pci = (PciInfo){.bus = bus, .device_id = 0x10de}; /* NVIDIA, and no particular product. */
    snprintf(pci->legacy_bus_id, sizeof pci->legacy_bus_id, "0000:%02X:00.0", pci->bus & 0xff);
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", pci->bus);
    return SUCCESS;
}

Status nvmlDeviceGetPciInfo_v3(Device device, PciInfo *pci) {
    REQUIRE(exists(device) && pci);
    return describe_bus(device, pci);
}

/* Before version 3 the structure ended in 16 reserved bytes, where `bus_id` now has 32. */
Status nvmlDeviceGetPciInfo_v2(Device device, void *pci) {
    REQUIRE(exists(device) && pci);
    PciInfo whole;
    nvmlDeviceGetPciInfo_v3(device, &whole);
    memset(whole.bus_id, 0, sizeof whole.bus_id);
    memcpy(pci, &whole, sizeof whole - 16);
    return SUCCESS;
}
ALIAS(nvmlDeviceGetPciInfo, nvmlDeviceGetPciInfo_v2);

Status nvmlDeviceGetHandleByPciBusId_v2(const char *id, Device *device) {
    REQUIRE(id && device);
    unsigned domain, bus, slot;
    if (sscanf(id, "%x:%x:%x", &domain, &bus, &slot) != 3) {
        domain = 0;
        REQUIRE(sscanf(id, "%x:%x", &bus, &slot) == 2);
    }
    if (domain || slot || !exists(bus)) return NOT_FOUND;
    *device = bus;
    return SUCCESS;
}
ALIAS(nvmlDeviceGetHandleByPciBusId, nvmlDeviceGetHandleByPciBusId_v2);

static unsigned architecture(unsigned sm) {
    enum { VOLTA = 5, TURING, AMPERE, ADA, HOPPER, BLACKWELL, RUBIN = 13 };
    if (sm == 107) return RUBIN;
    if (sm >= 100) return BLACKWELL;
    if (sm >= 89) return sm == 89 ? ADA : HOPPER;
    if (sm >= 75) return sm == 75 ? TURING : AMPERE;
    return sm >= 70 ? VOLTA : sm / 10 - 2;
}

#define NUMBER(name, value) \
    Status name(Device device, unsigned *number) { \
        REQUIRE(exists(device) && number); \
        *number = (value); \
        return SUCCESS; \
    }

NUMBER(nvmlDeviceGetIndex, device - 1)
NUMBER(nvmlDeviceGetMinorNumber, device - 1)
NUMBER(nvmlDeviceGetArchitecture, architecture(gpus.sm))
NUMBER(nvmlDeviceGetMemoryBusWidth, gpus.bus_bits)
NUMBER(nvmlDeviceGetBrand, 14 /* NVIDIA */)
NUMBER(nvmlDeviceGetComputeMode, 0 /* Default */)
NUMBER(nvmlDeviceGetVirtualizationMode, 0 /* None */)
NUMBER(nvmlDeviceGetMaxMigDeviceCount, 0)
NUMBER(nvmlDeviceIsMigDeviceHandle, 0)

Status nvmlDeviceGetName(Device device, char *name, unsigned size) {
    REQUIRE(exists(device) && name);
    return copy_text(name, size, gpus.name);
}

Status nvmlDeviceGetCudaComputeCapability(Device device, int *major, int *minor) {
    REQUIRE(exists(device) && major && minor);
    *major = gpus.sm / 10;
    *minor = gpus.sm % 10;
    return SUCCESS;
}

Status nvmlDeviceGetMigMode(Device device, unsigned *current, unsigned *pending) {
    REQUIRE(exists(device) && current && pending);
    *current = *pending = 0;
    return SUCCESS;
}

Status nvmlDeviceGetMaxClockInfo(Device device, Clock clock, unsigned *mhz) {
    REQUIRE(exists(device) && clock <= CLOCK_VIDEO && mhz);
    if (clock == CLOCK_VIDEO) return NOT_SUPPORTED;
    *mhz = clock == CLOCK_MEMORY ? gpus.memory_clock_mhz : gpus.clock_mhz;
    return SUCCESS;
}

/* The GPUs are idle, but at full speed, since callers divide by the clock. */
ALIAS(nvmlDeviceGetClockInfo, nvmlDeviceGetMaxClockInfo);
NUMBER(nvmlDeviceGetPerformanceState, 0)
NUMBER(nvmlDeviceGetPowerUsage, 0)

Status nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
    REQUIRE(exists(device) && memory);
    unsigned long long bytes = (unsigned long long)gpus.memory_mib << 20;
    *memory = (Memory){.total = bytes, .free = bytes};
    return SUCCESS;
}

Status nvmlDeviceGetMemoryInfo_v2(Device device, MemoryV2 *memory) {
    REQUIRE(exists(device) && memory);
    if (memory->version != (2 << 24 | sizeof *memory)) return ARGUMENT_VERSION_MISMATCH;
    unsigned long long bytes = (unsigned long long)gpus.memory_mib << 20;
    *memory = (MemoryV2){.version = memory->version, .total = bytes, .free = bytes};
    return SUCCESS;
}

Status nvmlDeviceGetUtilizationRates(Device device, Utilization *rates) {
    REQUIRE(exists(device) && rates);
    *rates = (Utilization){0};
    return SUCCESS;
}

static Status no_processes(Device device, unsigned *count, void *processes) {
    REQUIRE(exists(device) && count);
    *count = 0;
    return SUCCESS;
}
ALIAS(nvmlDeviceGetComputeRunningProcesses, no_processes);
ALIAS(nvmlDeviceGetComputeRunningProcesses_v2, no_processes);
ALIAS(nvmlDeviceGetComputeRunningProcesses_v3, no_processes);
ALIAS(nvmlDeviceGetGraphicsRunningProcesses, no_processes);
ALIAS(nvmlDeviceGetGraphicsRunningProcesses_v2, no_processes);
ALIAS(nvmlDeviceGetGraphicsRunningProcesses_v3, no_processes);
ALIAS(nvmlDeviceGetMPSComputeRunningProcesses_v2, no_processes);
ALIAS(nvmlDeviceGetMPSComputeRunningProcesses_v3, no_processes);

/* Every NVLink is up, and leads to one switch, through which each GPU reaches all the others. */

#define REQUIRE_LINK(output) \
    REQUIRE(exists(device) && (output)); \
    if (!gpus.nvlinks) return NOT_SUPPORTED; \
    REQUIRE(link < gpus.nvlinks)

#define LINK_NUMBER(name, value) \
    Status name(Device device, unsigned link, unsigned *number) { \
        REQUIRE_LINK(number); \
        *number = (value); \
        return SUCCESS; \
    }

enum { NVLINK_3 = 4, NVLINK_4 = 6, NVLINK_5 = 7 };

LINK_NUMBER(nvmlDeviceGetNvLinkState, 1 /* Enabled */)
LINK_NUMBER(nvmlDeviceGetNvLinkRemoteDeviceType, 2 /* Switch */)
LINK_NUMBER(nvmlDeviceGetNvLinkVersion,
            gpus.sm >= 100 ? NVLINK_5 : gpus.sm >= 90 ? NVLINK_4 : NVLINK_3)

Status nvmlDeviceGetNvLinkCapability(Device device, unsigned link, unsigned what, unsigned *has) {
    enum { P2P, SYSTEM_MEMORY, P2P_ATOMICS, SYSTEM_ATOMICS, SLI_BRIDGE, VALID };
    REQUIRE_LINK(has && what <= VALID);
    *has = what == P2P || what == P2P_ATOMICS || what == VALID;
    return SUCCESS;
}

Status nvmlDeviceGetNvLinkRemotePciInfo_v2(Device device, unsigned link, PciInfo *pci) {
    enum { SWITCH_BUS = 0xf0 };
    REQUIRE_LINK(pci);
    return describe_bus(SWITCH_BUS, pci);
}

Status nvmlDeviceGetP2PStatus(Device device, Device peer, unsigned what, unsigned *status) {
    enum { READ, WRITE, NVLINK, ATOMICS, PCI, P2P_OK = 0, P2P_NOT_SUPPORTED = 5 };
    REQUIRE(exists(device) && exists(peer) && what <= PCI && status);
    unsigned works = what == NVLINK || what == ATOMICS ? gpus.nvlinks : gpus.has_peer_access;
    *status = works ? P2P_OK : P2P_NOT_SUPPORTED;
    return SUCCESS;
}

/* From Hopper on, a GPU registers with its switch. The fabric ends at this machine, and so it
 * belongs to no cluster. */
Status nvmlDeviceGetGpuFabricInfo(Device device, Fabric *fabric) {
    enum { NO_FABRIC = 0, COMPLETED = 3 };
    REQUIRE(exists(device) && fabric);
    *fabric = (Fabric){.state = gpus.nvlinks && gpus.sm >= 90 ? COMPLETED : NO_FABRIC};
    return SUCCESS;
}

/* A version, which holds the size, comes before the same fields. Zeros after them say that the
 * fabric's health is not reported. */
Status nvmlDeviceGetGpuFabricInfoV(Device device, unsigned *version) {
    enum { V2 = 2 << 24 | 36, V3 = 3 << 24 | 40 };
    REQUIRE(exists(device) && version);
    if (*version != V2 && *version != V3) return ARGUMENT_VERSION_MISMATCH;
    memset(version + 1, 0, (*version & 0xffffff) - sizeof *version);
    return nvmlDeviceGetGpuFabricInfo(device, (Fabric *)(version + 1));
}

/* Real cards may refuse these too, so callers are ready for that. A missing symbol is worse:
 * torch asserts that some of them exist. */

static Status not_supported(Device device) {
    REQUIRE(exists(device));
    return NOT_SUPPORTED;
}
ALIAS(nvmlDeviceGetApplicationsClock, not_supported);
ALIAS(nvmlDeviceGetBAR1MemoryInfo, not_supported);
ALIAS(nvmlDeviceGetCpuAffinity, not_supported);
ALIAS(nvmlDeviceGetCpuAffinityWithinScope, not_supported);
ALIAS(nvmlDeviceGetCurrPcieLinkGeneration, not_supported);
ALIAS(nvmlDeviceGetCurrPcieLinkWidth, not_supported);
ALIAS(nvmlDeviceGetCurrentClocksEventReasons, not_supported);
ALIAS(nvmlDeviceGetCurrentClocksThrottleReasons, not_supported);
ALIAS(nvmlDeviceGetDecoderUtilization, not_supported);
ALIAS(nvmlDeviceGetEccMode, not_supported);
ALIAS(nvmlDeviceGetEncoderUtilization, not_supported);
ALIAS(nvmlDeviceGetEnforcedPowerLimit, not_supported);
ALIAS(nvmlDeviceGetFanSpeed, not_supported);
ALIAS(nvmlDeviceGetFanSpeed_v2, not_supported);
ALIAS(nvmlDeviceGetFieldValues, not_supported);
ALIAS(nvmlDeviceGetMaxPcieLinkGeneration, not_supported);
ALIAS(nvmlDeviceGetMaxPcieLinkWidth, not_supported);
ALIAS(nvmlDeviceGetMemoryAffinity, not_supported);
ALIAS(nvmlDeviceGetMigDeviceHandleByIndex, not_supported);
ALIAS(nvmlDeviceGetNumGpuCores, not_supported);
ALIAS(nvmlDeviceGetNumaNodeId, not_supported);
ALIAS(nvmlDeviceGetNvLinkRemotePciInfo, not_supported);
ALIAS(nvmlDeviceGetPcieThroughput, not_supported);
ALIAS(nvmlDeviceGetPersistenceMode, not_supported);
ALIAS(nvmlDeviceGetPowerManagementLimit, not_supported);
ALIAS(nvmlDeviceGetSerial, not_supported);
ALIAS(nvmlDeviceGetTemperature, not_supported);
ALIAS(nvmlDeviceGetTemperatureThreshold, not_supported);
ALIAS(nvmlDeviceGetTemperatureV, not_supported);
ALIAS(nvmlDeviceGetTopologyCommonAncestor, not_supported);
ALIAS(nvmlDeviceGetTotalEccErrors, not_supported);
ALIAS(nvmlDeviceGetTotalEnergyConsumption, not_supported);
ALIAS(nvmlDeviceGetVbiosVersion, not_supported);
ALIAS(nvmlDeviceSetCpuAffinity, not_supported);
