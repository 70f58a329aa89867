// Preloaded into nvcc's host preprocessor. Logs each path that it tries, ended by a zero, and gives
// it the snapshot's copy of a file that it names by absolute path. ROOT and LOG are macros.
#undef _FILE_OFFSET_BITS
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// Not <fcntl.h> or <sys/stat.h>, whose declarations of the functions below differ between releases.
enum { CWD = -100, WRITES = 03, CREATE = 0100, APPEND = 02000, LONGEST = 8192 };

static const char* tried(const char* path, char* copy, int opening) {
    const char* program = program_invocation_short_name;
    if (strncmp(program, "cc1", 3) && !strstr(program, "clang")) return path;
    int saved = errno, inside = !strncmp(path, "/proc/", 6);
    // Outside the project, a compiler's driver looks at much that is no header.
    if (inside || opening) {
        int log = syscall(SYS_openat, CWD, LOG, 1 | CREATE | APPEND, 0600);
        if (write(log, path, strlen(path) + 1) < 0) _exit(1);
        close(log);
    }
    snprintf(copy, LONGEST, "%s%s", ROOT, path);
    int redirect = !inside && path[0] == '/' && !syscall(SYS_faccessat, CWD, copy, F_OK);
    errno = saved;
    return redirect ? copy : path;
}

static int open_file(const char* path, int flags, int mode) {
    char copy[LONGEST];
    return syscall(SYS_openat, CWD, flags & WRITES ? path : tried(path, copy, 1), flags, mode);
}

static int stat_file(const char* path, void* status) {
    char copy[LONGEST];
    return syscall(SYS_newfstatat, CWD, tried(path, copy, 0), status, 0);
}

extern "C" {
int open(const char* path, int flags, int mode) { return open_file(path, flags, mode); }
int open64(const char* path, int flags, int mode) { return open_file(path, flags, mode); }
int stat(const char* path, void* status) { return stat_file(path, status); }
int stat64(const char* path, void* status) { return stat_file(path, status); }
int __xstat(int, const char* path, void* status) { return stat_file(path, status); }
int __xstat64(int, const char* path, void* status) { return stat_file(path, status); }
}
