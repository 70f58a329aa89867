/* Preloaded into the compilers of a build. For each path that one tries and each variable that it
 * reads, this appends a letter, the name and a zero to the file that KBUNDLE_READS names.
 *
 * The letter is h for a preprocessor's path, l for a linker's, r for another tool's, w for a write
 * and v for a variable.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stddef.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* Not <fcntl.h>, <stdio.h> or <sys/stat.h>, whose declarations differ between releases. */
enum { CWD = -100, WRITES = 03, WRITE_ONLY = 01, APPEND = 02000 };

static char *variable(const char *name) {
    size_t size = strlen(name);
    for (char **each = environ; each && *each; each++)
        if (!strncmp(*each, name, size) && (*each)[size] == '=') return *each + size + 1;
    return NULL;
}

static int is_preprocessor(void) {
    const char *program = program_invocation_short_name;
    return !strncmp(program, "cc1", 3) || strstr(program, "clang");
}

static int is_linker(void) {
    const char *program = program_invocation_short_name;
    return !strncmp(program, "ld", 2) || strstr(program, "-ld") || strstr(program, "link") ||
           !strcmp(program, "collect2") || !strcmp(program, "mold");
}

/* The log is opened each time, since a tool may close what it does not know. */
static void note(char kind, const char *name) {
    int saved = errno, log = syscall(SYS_openat, CWD, variable("KBUNDLE_READS"), WRITE_ONLY | APPEND);
    if (kind == 'r' && is_preprocessor()) kind = 'h';
    if (kind == 'r' && is_linker()) kind = 'l';
    struct iovec parts[] = {{&kind, 1}, {(void *)name, strlen(name) + 1}};
    /* A read that goes unseen could make stale code, so the build must fail instead. */
    if (writev(log, parts, 2) != (ssize_t)strlen(name) + 2) _exit(70);
    close(log);
    errno = saved;
}

char *getenv(const char *name) { return note('v', name), variable(name); }

#define WATCH(result, name, parameters, arguments, condition, kind) \
    result name parameters {                                        \
        if (path && (condition)) note(kind, path);                  \
        return ((result(*) parameters)dlsym(RTLD_NEXT, #name))arguments; \
    }
#define OPEN(name) \
    WATCH(int, name, (const char *path, int flags, int mode), (path, flags, mode), 1, \
          flags & WRITES ? 'w' : 'r')
#define OPEN_AT(name)                                                                          \
    WATCH(int, name, (int at, const char *path, int flags, int mode), (at, path, flags, mode), \
          at == CWD || *path == '/', flags & WRITES ? 'w' : 'r')
#define STREAM(name) \
    WATCH(void *, name, (const char *path, const char *mode), (path, mode), 1, \
          *mode == 'r' ? 'r' : 'w')
/* Other tools test many paths only to find programs. */
#define TEST(result, name, parameters, arguments) \
    WATCH(result, name, parameters, arguments, is_preprocessor(), 'h')

OPEN(open)
OPEN(open64)
OPEN_AT(openat)
OPEN_AT(openat64)
STREAM(fopen)
STREAM(fopen64)
TEST(int, stat, (const char *path, void *status), (path, status))
TEST(int, stat64, (const char *path, void *status), (path, status))
TEST(int, __xstat, (int version, const char *path, void *status), (version, path, status))
TEST(int, __xstat64, (int version, const char *path, void *status), (version, path, status))
/* GCC opens a system header by its real path, which would hide the link that led there. */
TEST(char *, realpath, (const char *path, char *real), (path, real))
TEST(char *, __realpath_chk, (const char *path, char *real, size_t size), (path, real, size))
TEST(char *, canonicalize_file_name, (const char *path), (path))
