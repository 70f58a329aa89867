/* libnccl. Python carries out each transfer, in two steps: a rank posts what it gives, and then
 * waits for the others' posts. In a group all are posted first, so that none waits for another. */
#include "dry.h"

#include <nccl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

struct ncclComm {
    Communicator own;
};

static __thread int groups;

ncclResult_t ncclGetVersion(int *version) { GIVE(version, NCCL_VERSION_CODE); }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    return getrandom(id, sizeof *id, 0) == sizeof *id ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    *comm = malloc(sizeof **comm);
    (*comm)->own = (Communicator){.size = size, .rank = rank};
    memcpy(&(*comm)->own.key, &id, sizeof(uint64_t));
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int count,
                                      ncclUniqueId *ids, ncclConfig_t *config) {
    return ncclCommInitRank(comm, size, *ids, rank);
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices) {
    ncclUniqueId id;
    TRY(ncclGetUniqueId(&id));
    for (int rank = 0; rank < size; rank++)
        ncclCommInitRank(&comms[rank], size, id, rank);
    return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *part,
                           ncclConfig_t *config) {
    Communicator own = comm->own;
    if (!dry_hooks.split || dry_hooks.split(&own, color, key)) return ncclRemoteError;
    if (color == NCCL_SPLIT_NOCOLOR) GIVE(part, NULL);
    GIVE(&(*part = malloc(sizeof **part))->own, own);
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) { GIVE(size, comm->own.size); }

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { GIVE(rank, comm->own.rank); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
    GIVE(error, ncclSuccess);
}

ncclResult_t ncclCommRegister(const ncclComm_t comm, void *address, size_t size, void **handle) {
    GIVE(handle, dry_handle());
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
/* The other ranks' kernels may write to a window. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *address, size_t size,
                                    ncclWindow_t *window, int flags) {
    if (dry_share(address)) return ncclInvalidArgument;
    GIVE(window, dry_handle());
}
#endif

ncclResult_t ncclMemAlloc(void **address, size_t size) {
    return dry_allocate(address, size, DEVICE, 0) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclMemFree(void *address) {
    return dry_free(address) ? ncclInvalidArgument : ncclSuccess;
}

/* Python knows no such reduction, so its results are made up. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *reduction, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t place, ncclComm_t comm) {
    GIVE(reduction, ncclNumOps);
}

ncclResult_t ncclGroupStart(void) { return groups++, ncclSuccess; }

ncclResult_t ncclGroupEnd(void) {
    groups -= groups > 0;
    return !groups && dry_hooks.complete && dry_hooks.complete() ? ncclRemoteError : ncclSuccess;
}

static ncclResult_t submit(Transfer transfer) {
    if (!dry_hooks.post || dry_hooks.post(&transfer)) return ncclRemoteError;
    return ncclGroupStart(), ncclGroupEnd();
}

#define SUBMIT(kind, from, to, ...) \
    return submit((Transfer){kind, &comm->own, from, to, count, type, __VA_ARGS__})

/* In later releases each collective has a twin that also takes settings for its speed. */
#ifdef NCCL_COLLCONFIG_INITIALIZER
#define TWIN(name, body, ...) \
    ncclResult_t name##Config(__VA_ARGS__, const ncclCollConfig_t *config) body
#else
#define TWIN(name, body, ...)
#endif
#define DEFINE(name, body, ...)    \
    ncclResult_t name(__VA_ARGS__) \
    body TWIN(name, body, __VA_ARGS__)
#define BUFFERS const void *from, void *to, size_t count, ncclDataType_t type
#define WHERE ncclComm_t comm, cudaStream_t stream

DEFINE(ncclAllReduce, { SUBMIT("all_reduce", from, to, op); }, BUFFERS, ncclRedOp_t op, WHERE)
DEFINE(
    ncclReduceScatter, { SUBMIT("reduce_scatter", from, to, op); }, BUFFERS, ncclRedOp_t op, WHERE)
DEFINE(
    ncclReduce, { SUBMIT("reduce", from, to, op, root); }, BUFFERS, ncclRedOp_t op, int root, WHERE)
DEFINE(ncclBroadcast, { SUBMIT("broadcast", from, to, .peer = root); }, BUFFERS, int root, WHERE)
DEFINE(ncclGather, { SUBMIT("gather", from, to, .peer = root); }, BUFFERS, int root, WHERE)
DEFINE(ncclScatter, { SUBMIT("scatter", from, to, .peer = root); }, BUFFERS, int root, WHERE)
DEFINE(ncclAllGather, { SUBMIT("all_gather", from, to); }, BUFFERS, WHERE)
DEFINE(ncclAlltoAll, { SUBMIT("all_to_all", from, to); }, BUFFERS, WHERE)

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, WHERE) {
    SUBMIT("broadcast", buffer, buffer, .peer = root);
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, WHERE) {
    SUBMIT("send", from, NULL, .peer = peer);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, WHERE) {
    SUBMIT("receive", NULL, to, .peer = peer);
}
