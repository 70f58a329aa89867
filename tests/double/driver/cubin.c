/* Reads kernels, their limits and their variables out of a cubin's ELF sections. */
#include "double.h"

#include <elf.h>

enum { SYMBOL_IS_MANAGED = 0x04, SYMBOL_IS_KERNEL = 0x10 };
enum { MACHINE_CUDA = 190, MAX_IMAGE = 1 << 30, RESERVED_SHARED = 1024 };

/* `.nv.info` and `.nv.compat` are runs of records. */
enum { FORMAT_WITH_PAYLOAD = 4 };
enum { COMPAT_ARCH_SPECIFIC = 0x09 };
enum {
    INFO_MAX_THREADS = 0x05,
    INFO_REQUIRED_THREADS = 0x10,
    INFO_FRAME = 0x11,
    INFO_PARAMETER = 0x17,
    INFO_REGISTERS = 0x2f,
    INFO_CLUSTER = 0x3d,
    INFO_EXPLICIT_CLUSTER = 0x3e,
    INFO_MAX_CLUSTER = 0x3f,
    INFO_LARGE_PARAMETER = 0x45,
    INFO_BLOCKS_ARE_CLUSTERS = 0x5b,
};

typedef struct {
    uint8_t format, attribute;
    uint16_t value;
    uint32_t words[3]; /* The start of the payload. */
} Record;

typedef struct {
    const char *start;
    size_t size;
} Span;

typedef struct {
    const char *bytes;
    const Elf64_Ehdr *header;
    const Elf64_Shdr *sections;
} Elf;

static Elf open_elf(const char *bytes) {
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)bytes;
    return (Elf){bytes, header, (const Elf64_Shdr *)(bytes + header->e_shoff)};
}

/* The section and program tables follow all the sections, so the later of them ends the image. */
static size_t image_size(const Elf64_Ehdr *header) {
    if (header->e_shoff > MAX_IMAGE || header->e_phoff > MAX_IMAGE) return 0;
    size_t sections = header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr);
    size_t programs = header->e_phoff + header->e_phnum * sizeof(Elf64_Phdr);
    return sections > programs ? sections : programs;
}

/* Empty for a section that is missing, has no bytes in the file, or reaches past its end. */
static Span contents(const Elf *elf, const Elf64_Shdr *section) {
    size_t size = image_size(elf->header);
    if (!section || section->sh_type == SHT_NOBITS || section->sh_offset > size ||
        section->sh_size > size - section->sh_offset)
        return (Span){0};
    return (Span){elf->bytes + section->sh_offset, section->sh_size};
}

static const char *string_at(const Elf *elf, size_t table, size_t offset) {
    Span span = contents(elf, table < elf->header->e_shnum ? &elf->sections[table] : NULL);
    bool ends = offset < span.size && memchr(span.start + offset, 0, span.size - offset);
    return ends ? span.start + offset : "";
}

/* What follows `prefix` in a section's name, or NULL. */
static const char *name_after(const Elf *elf, const Elf64_Shdr *section, const char *prefix) {
    const char *name = string_at(elf, elf->header->e_shstrndx, section->sh_name);
    return strncmp(name, prefix, strlen(prefix)) ? NULL : name + strlen(prefix);
}

static const Elf64_Shdr *find_section(const Elf *elf, const char *prefix, const char *suffix) {
    for (size_t index = 0; index < elf->header->e_shnum; index++) {
        const char *rest = name_after(elf, &elf->sections[index], prefix);
        if (rest && !strcmp(rest, suffix)) return &elf->sections[index];
    }
    return NULL;
}

static bool next_record(Span *span, Record *record) {
    const size_t head = offsetof(Record, words);
    if (span->size < head) return false;
    *record = (Record){0};
    memcpy(record, span->start, head);
    size_t size = head + (record->format == FORMAT_WITH_PAYLOAD ? record->value : 0);
    if (size > span->size) return false;
    memcpy(record, span->start, size < sizeof *record ? size : sizeof *record);
    *span = (Span){span->start + size, span->size - size};
    return true;
}

static void read_parameter(KernelInfo *kernel, const Record *record, size_t capacity) {
    unsigned ordinal = record->words[1] & 0xffff, offset = record->words[1] >> 16;
    unsigned word = record->words[2];
    if (ordinal >= capacity) return;
    kernel->parameters[ordinal] =
        (Parameter){offset, record->attribute == INFO_PARAMETER ? word >> 18 : word & 0xffff};
    if (ordinal >= kernel->parameter_count) kernel->parameter_count = ordinal + 1;
}

static KernelInfo read_kernel(const Elf *elf, const char *symbol, size_t index, int capability) {
    KernelInfo kernel = {.symbol = symbol};
    Record record;

    Span own = contents(elf, find_section(elf, ".nv.info.", symbol));
    size_t capacity = own.size / sizeof record;
    kernel.parameters = keep(capacity * sizeof(Parameter));
    while (next_record(&own, &record)) {
        Dim dim = {record.words[0], record.words[1], record.words[2]};
        switch (record.attribute) {
        case INFO_MAX_THREADS: kernel.max_block = dim; break;
        case INFO_REQUIRED_THREADS: kernel.required_block = dim; break;
        case INFO_CLUSTER: kernel.cluster = dim; break;
        case INFO_EXPLICIT_CLUSTER: kernel.explicit_cluster = true; break;
        case INFO_MAX_CLUSTER: kernel.max_cluster = dim.x; break;
        case INFO_BLOCKS_ARE_CLUSTERS: kernel.blocks_are_clusters = true; break;
        case INFO_PARAMETER:
        case INFO_LARGE_PARAMETER: read_parameter(&kernel, &record, capacity); break;
        }
    }

    Span common = contents(elf, find_section(elf, ".nv.info", ""));
    while (next_record(&common, &record)) {
        if (record.words[0] != index) continue;
        if (record.attribute == INFO_REGISTERS) kernel.registers = record.words[1];
        if (record.attribute == INFO_FRAME) kernel.frame = record.words[1];
    }

    const Elf64_Shdr *shared = find_section(elf, ".nv.shared.", symbol);
    kernel.static_shared = shared ? shared->sh_size : 0;
    if (capability >= 90 && kernel.static_shared >= RESERVED_SHARED)
        kernel.static_shared -= RESERVED_SHARED;
    return kernel;
}

static void read_variable(const Elf *elf, const char *name, const Elf64_Sym *symbol, Cubin *cubin) {
    if (symbol->st_shndx >= elf->header->e_shnum || !symbol->st_size) return;
    const Elf64_Shdr *section = &elf->sections[symbol->st_shndx];
    if (!name_after(elf, section, ".nv.global") && !name_after(elf, section, ".nv.constant3"))
        return;
    Span span = contents(elf, section);
    bool stored = symbol->st_value <= span.size && symbol->st_size <= span.size - symbol->st_value;
    cubin->variables[cubin->variable_count++] =
        (VariableInfo){name, symbol->st_size, stored ? span.start + symbol->st_value : NULL,
                       symbol->st_other & SYMBOL_IS_MANAGED};
}

static bool read_symbols(const Elf *elf, Cubin *cubin) {
    const Elf64_Shdr *table = find_section(elf, ".symtab", "");
    Span span = contents(elf, table);
    size_t count = span.size / sizeof(Elf64_Sym);
    cubin->kernels = keep(count * sizeof(KernelInfo));
    cubin->variables = keep(count * sizeof(VariableInfo));
    for (size_t index = 0; index < count; index++) {
        const Elf64_Sym *symbol = (const Elf64_Sym *)span.start + index;
        const char *name = string_at(elf, table->sh_link, symbol->st_name);
        int type = ELF64_ST_TYPE(symbol->st_info);
        if (type == STT_FUNC && symbol->st_other & SYMBOL_IS_KERNEL)
            cubin->kernels[cubin->kernel_count++] =
                read_kernel(elf, name, index, cubin->capability);
        else if (type == STT_OBJECT) read_variable(elf, name, symbol, cubin);
    }
    return count > 0;
}

/* Version 8 of the ELF ABI moved the capability up a byte, and CUDA 13 moved the `a` flag out. */
static void read_target(const Elf *elf, Cubin *cubin) {
    Elf64_Word flags = elf->header->e_flags;
    bool old = elf->header->e_ident[EI_ABIVERSION] < 8;
    cubin->capability = (old ? flags : flags >> 8) & 0xff;
    cubin->arch_specific = flags & (old ? 0x800 : 0x8);

    Record record;
    Span compatibility = contents(elf, find_section(elf, ".nv.compat", ""));
    while (next_record(&compatibility, &record))
        if (record.attribute == COMPAT_ARCH_SPECIFIC) cubin->arch_specific |= record.value != 0;

    struct {
        Elf64_Nhdr header;
        char owner[12];
        uint16_t version, capability, toolkit; /* As 135 for 13.5. */
    } note;
    Span span = contents(elf, find_section(elf, ".note.nv.cuinfo", ""));
    if (span.size < sizeof note) return;
    memcpy(&note, span.start, sizeof note);
    cubin->toolkit_major = note.toolkit / 10;
}

bool read_cubin(const void *image, Cubin *cubin) {
    const Elf64_Ehdr *header = image;
    if (strncmp(image, ELFMAG, SELFMAG) || header->e_ident[EI_CLASS] != ELFCLASS64 ||
        header->e_machine != MACHINE_CUDA || image_size(header) < sizeof *header)
        return false;
    *cubin = (Cubin){.size = image_size(header)};
    cubin->bytes = keep_copy(image, cubin->size);
    Elf elf = open_elf(cubin->bytes);
    read_target(&elf, cubin);
    return read_symbols(&elf, cubin);
}
