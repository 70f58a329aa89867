/* Logs where each kernel's image came from, for `dryrun/origins.py` to read after the workload.
 *
 * An origin holds on to its bytes from the time that they are loaded, so its file may be renamed or
 * deleted. They are hashed when a kernel of theirs is first logged, which for most is never. */
#define _GNU_SOURCE
#include "dry.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct Origin {
    const char *path; /* Empty for an image that was only ever seen in memory. */
    const void *bytes;
    size_t size;
    bool is_file;       /* Whether those are all of the file's bytes. */
    const char *digest; /* NULL until it is needed, and empty for an installed package's file. */
};

typedef struct Library {
    Origin *origin;
    uintptr_t base;
    const char *name;
    struct stat status;
    struct Library *earlier;
} Library;

/* Read once, since a program may empty its environment. NULL if nobody reads the log. */
static const char *folder;

__attribute__((constructor)) static void find_folder(void) {
    const char *given = getenv("KBUNDLE_DRY_ORIGINS");
    folder = given ? strdup(given) : NULL;
}

static void write_out(const char *name, int flags, const void *bytes, size_t size) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666);
    if (file < 0 || write(file, bytes, size) != (ssize_t)size)
        fprintf(stderr, "kbundle: cannot write %s (%m), so the report may omit kernels.\n", path);
    if (file >= 0) close(file);
}

/* In one write, since every process appends to the same file. */
static void append(const char *event, const char *text, const char *digest, const char *path) {
    char *record;
    int size = asprintf(&record, "%s%c%s%c%s%c%s", event, 0, text, 0, digest, 0, path);
    if (size >= 0) write_out("log", O_APPEND, record, size + 1), free(record);
}

/* NULL if the file is empty or cannot be read. */
static void *mapped(const char *path, struct stat *status) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return NULL;
    void *bytes = fstat(file, status)
                      ? MAP_FAILED
                      : mmap(NULL, status->st_size, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    return bytes == MAP_FAILED ? NULL : bytes;
}

/* `row` is a newline, a path and a comma. */
static bool has_row(const char *record, const char *row) {
    struct stat status;
    char *text = mapped(record, &status);
    if (!text) return false;
    size_t size = status.st_size, length = strlen(row);
    bool found = memmem(text, size, row, length) ||
                 (size >= length && !memcmp(text, row + 1, length - 1));
    return munmap(text, size), found;
}

/* Whether a distribution in any folder above this file lists it. */
static bool is_installed(const char *path) {
    char above[PATH_MAX], row[PATH_MAX + 2], record[2 * PATH_MAX];
    snprintf(above, sizeof above, "%s", path);
    bool found = false;
    for (char *slash; !found && (slash = strrchr(above, '/'));) {
        *slash = 0;
        snprintf(row, sizeof row, "\n%s,", path + (slash - above) + 1);
        DIR *entries = opendir(above);
        for (struct dirent *entry; !found && entries && (entry = readdir(entries));) {
            snprintf(record, sizeof record, "%s/%s/RECORD", above, entry->d_name);
            found = !fnmatch("*.dist-info", entry->d_name, 0) && has_row(record, row);
        }
        if (entries) closedir(entries);
    }
    return found;
}

Origin *dry_origin(const char *path, const void *bytes, size_t size, bool is_file) {
    if (!folder) return NULL;
    Origin *origin = malloc(sizeof *origin);
    *origin = (Origin){realpath(path, NULL) ?: strdup(path), bytes, size, is_file};
    return origin;
}

/* `wanted` comes with an address in `base`, and leaves with the library whose file has it. */
static int holds(struct dl_phdr_info *library, size_t size, void *wanted) {
    Library *found = wanted;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        uintptr_t offset = found->base - library->dlpi_addr - segment->p_vaddr;
        if (segment->p_type != PT_LOAD || offset >= segment->p_filesz) continue;
        found->base = library->dlpi_addr;
        found->name = *library->dlpi_name ? library->dlpi_name : "/proc/self/exe";
        return true;
    }
    return false;
}

/* Another file may be loaded under the name and at the address of one that was unloaded. */
static bool is_replaced(const Library *library) {
    struct stat now;
    return !stat(library->name, &now) &&
           (now.st_ino != library->status.st_ino ||
            memcmp(&now.st_mtim, &library->status.st_mtim, sizeof now.st_mtim));
}

/* dladdr would search all of a library's symbols, for each of torch's hundreds of fatbins. */
Origin *dry_library_at(const void *address) {
    static Library *latest;
    Library found = {.base = (uintptr_t)address};
    if (!folder || !dl_iterate_phdr(holds, &found)) return NULL;
    for (Library *known = __atomic_load_n(&latest, __ATOMIC_ACQUIRE); known; known = known->earlier)
        if (known->base == found.base && !strcmp(known->name, found.name) && !is_replaced(known))
            return known->origin;
    const void *bytes = mapped(found.name, &found.status);
    if (!bytes) return NULL;
    found.origin = dry_origin(found.name, bytes, found.status.st_size, true);
    found.name = strdup(found.name), found.earlier = __atomic_load_n(&latest, __ATOMIC_ACQUIRE);
    /* A race may drop an entry, which costs only a second mapping. */
    __atomic_store_n(&latest, memcpy(malloc(sizeof found), &found, sizeof found), __ATOMIC_RELEASE);
    return found.origin;
}

/* Threads that race here get the same answer. So there is no lock, which a fork could inherit. */
static const char *digest_of(Origin *origin) {
    const char *known = __atomic_load_n(&origin->digest, __ATOMIC_ACQUIRE);
    if (known) return known;
    char *digest = calloc(65, 1);
    if (!is_installed(origin->path)) dry_sha256(origin->bytes, origin->size, digest);
    /* An image does not say how much padding its file had, so the reader tries each amount. */
    if (*digest && !origin->is_file) write_out(digest, 0, origin->bytes, origin->size);
    __atomic_store_n(&origin->digest, digest, __ATOMIC_RELEASE);
    return digest;
}

void dry_log(const char *event, const char *symbol, Origin *origin) {
    if (origin && *digest_of(origin)) append(event, symbol, digest_of(origin), origin->path);
}

void dry_log_launch(Kernel *kernel) {
    if (kernel->is_logged) return;
    dry_log("launched", kernel->name, kernel->origin);
    kernel->is_logged = true;
}

int dry_refuse_aloud(const char *what, int status) {
    static const char *latest = "";
    dry_refuse(what, status);
    if (folder && !dry_hooks.refuse && strcmp(latest, what))
        latest = strdup(what), append("refused", what, "", "");
    return status;
}
