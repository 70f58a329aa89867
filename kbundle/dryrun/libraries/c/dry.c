/* The way from the stand-ins to Python, and back. */
#include "dry.h"

#include <elf.h>
#include <stdio.h>
#include <string.h>

enum { NOT_SUPPORTED = 801, FATBIN_WRAPPER = 0x466243B1, FATBIN = 0xBA55ED50 };

Hooks dry_hooks;
uint64_t dry_capture;

static __thread bool in_operator;
static __thread char refused[256], message[2048];

bool dry_in_operator(void) { return in_operator; }

void dry_enter_operator(void) { in_operator = true, refused[0] = 0; }

void dry_leave_operator(void) { in_operator = false; }

/* What this thread's latest operator was refused, or "". */
const char *dry_refused(void) { return refused; }

/* For the libraries' error strings, through which the program hears of a refusal. */
void dry_set_message(const char *text) { snprintf(message, sizeof message, "%s", text); }

const char *dry_message(void) { return *message ? message : "kbundle's dry run cannot do this"; }

int dry_refuse(const char *what, int status) {
    snprintf(refused, sizeof refused, "%s", what);
    snprintf(message, sizeof message, "kbundle's dry run cannot %s. Replay with --on-device.",
             what);
    if (!in_operator && dry_hooks.refuse) dry_hooks.refuse(what);
    return status;
}

int dry_write(void *address) {
    return !in_operator && dry_hooks.write && dry_hooks.write(address) ? NOT_SUPPORTED : 0;
}

int dry_upload(const void *from, size_t size) {
    if (in_operator || !dry_hooks.upload || dry_find(from).place >= DEVICE) return 0;
    return dry_hooks.upload(from, size) ? NOT_SUPPORTED : 0;
}

bool dry_output(void *address) {
    if (!address) return true;
    return dry_find(address).place >= DEVICE && !dry_write(address);
}

int dry_copy(void *to, const void *from, size_t size) {
    if (!size) return 0;
    if (dry_find(to).place >= DEVICE) return dry_upload(from, size) ?: dry_write(to);
    if (dry_find(from).place >= DEVICE) {
        if (in_operator || !dry_hooks.read)
            return dry_refuse("read a kernel's result", NOT_SUPPORTED);
        if (dry_hooks.read(from, size)) return NOT_SUPPORTED;
    }
    memmove(to, from, size);
    return 0;
}

int dry_launch(Kernel *kernel, void **arguments) {
    dry_log_launch(kernel);
    if (in_operator) return 0;
    if (!dry_hooks.launch)
        return dry_refuse_aloud("launch a kernel without torch", NOT_SUPPORTED);
    return dry_hooks.launch(kernel, arguments) ? NOT_SUPPORTED : 0;
}

void *dry_handle(void) {
    static uintptr_t latest = 1 << 12;
    return (void *)__atomic_add_fetch(&latest, 16, __ATOMIC_RELAXED);
}

/* CUDA takes an image with no size, so each kind must tell its own. */
Kernel dry_kernel(const void *image, const char *name) {
    if (*(const uint32_t *)image == FATBIN_WRAPPER) image = ((const void *const *)image)[1];
    if (*(const uint32_t *)image == FATBIN)
        return (Kernel){image, 16 + ((uint64_t *)image)[1], name};
    if (memcmp(image, ELFMAG, SELFMAG)) return (Kernel){image, strlen(image), name};
    const Elf64_Ehdr *elf = image;
    size_t sections = elf->e_shoff + (size_t)elf->e_shnum * elf->e_shentsize;
    size_t segments = elf->e_phoff + (size_t)elf->e_phnum * elf->e_phentsize;
    return (Kernel){image, sections > segments ? sections : segments, name};
}
