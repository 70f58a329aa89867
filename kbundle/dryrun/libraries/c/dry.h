/* What the stand-ins for NVIDIA's libraries share. They run nothing on a device and know no values:
 * they tell Python what a call would have touched, through `dry_hooks`. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Where an image came from: a library, another file, or memory. */
typedef struct Origin Origin;

/* A kernel, as it was registered or loaded. Its image is a cubin, a fatbin or PTX. */
typedef struct {
    const void *image;
    size_t size;
    const char *name;
    Origin *origin;
    bool is_logged; /* Whether the log has a launch of it. */
} Kernel;

typedef struct {
    int registers, static_shared, local, max_threads;
} Resources;

typedef struct {
    uint64_t key; /* The same in every rank. */
    int size, rank;
} Communicator;

typedef struct {
    const char *kind;
    const Communicator *communicator;
    const void *from;
    void *to;
    size_t count;
    int type, reduction, peer;
} Transfer;

/* Each that returns an int gives 0 for success. All are NULL until torch is imported. */
typedef struct {
    void (*refuse)(const char *what);
    int (*write)(const void *address); /* NULL: it may be anywhere. */
    int (*upload)(const void *address, size_t size); /* These bytes go to a device. */
    int (*read)(const void *address, size_t size);
    int (*launch)(const Kernel *kernel, void **arguments);
    void (*describe)(const Kernel *kernel, Resources *resources);
    int (*list)(const Kernel *whole, const char *const **symbols, unsigned *count);
    int (*replay)(uint64_t capture);
    int (*post)(const Transfer *transfer);
    int (*complete)(void);
    int (*split)(Communicator *communicator, int color, int key);
    int (*share)(const void *address, size_t size); /* A peer may write these from now on. */
} Hooks;

extern Hooks dry_hooks;
extern uint64_t dry_capture; /* The stream capture under way, or 0. */

/* Python accounts for all that one of torch's operators does, so inside one no hook is called. */
bool dry_in_operator(void);

/* Notes that the dry run cannot do `what`, and gives `status` back. */
int dry_refuse(const char *what, int status);
const char *dry_message(void);

/* As `dry_refuse`, and the report has it even from a process with no torch. */
int dry_refuse_aloud(const char *what, int status);

/* These give NULL where no log is kept. `bytes` must last until the origin's last `dry_log`. */
Origin *dry_origin(const char *path, const void *bytes, size_t size, bool is_file);
Origin *dry_library_at(const void *address); /* Also NULL if no library's file has it. */

void dry_log(const char *event, const char *symbol, Origin *origin);
void dry_log_launch(Kernel *kernel); /* After a kernel's first, it costs one truth test. */
void dry_sha256(const void *data, size_t size, char hex[65]);

typedef enum { PAGEABLE, PINNED, DEVICE, MANAGED } Place; /* As cudaMemoryType numbers them. */

/* Whose memory is behind an allocation's addresses. Only its own counts as used on a device. */
typedef enum { OWN, RESERVED, PEERS } Backing;

typedef struct {
    char *start;
    size_t size;
    Place place;
    int device;
    bool registered; /* The program had it already, and asked for it to be pinned. */
    unsigned long long id;
    Backing backing;
    bool is_shared;
} Allocation;

/* These give a CUresult, which for these errors is the cudaError_t too. */
int dry_allocate(void **address, size_t size, Place place, int device);
int dry_reserve(void **address, size_t size, size_t alignment, Backing backing, int device);
int dry_share(const void *address); /* A peer may write anywhere in its allocation from now on. */
int dry_pin(void *address, size_t size, int device);
int dry_unpin(void *address);
int dry_free(void *address);
int dry_copy(void *to, const void *from, size_t size);
int dry_write(void *address);
int dry_upload(const void *from, size_t size);
int dry_launch(Kernel *kernel, void **arguments);

Allocation dry_find(const void *address);
size_t dry_available(int device, size_t total);
void dry_count(int device, ptrdiff_t bytes); /* Of used memory that no allocation owns. */
Kernel dry_kernel(const void *image, const char *name);

/* Writes through an argument of a mathematical library. False if that is in the host's memory. */
bool dry_output(void *address);

/* A handle that is never read, and unlike any other. */
void *dry_handle(void);

/* How any two of the GPUs reach each other's memory, as `PeerLink` in cards.py numbers it. */
typedef enum { NO_LINK, PCIE, NVLINK } PeerLink;

/* These three are the driver's. */
PeerLink dry_peer_link(void);
unsigned dry_handle_types(const void *address); /* The shareable handles that a mapping allows. */
bool dry_is_function(const void *handle);

/* GPU `number`'s identity, as the stand-in for NVML has it too. */
#define DRY_UUID(number) \
    {'k', 'b', 'u', 'n', 'd', 'l', 'e', '-', 'd', 'r', 'y', '-', 'r', 'u', 'n', number}
#define DRY_PCI_FORMAT "0000:%02X:00.0"

#define TRY(call)                  \
    do {                           \
        int status = (call);       \
        if (status) return status; \
    } while (0)

/* The body of an entry point that has one output. */
#define GIVE(output, value) return *(output) = (value), 0
