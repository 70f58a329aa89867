/* Libraries and modules. A library reaches a device, and gets its copy of the variables there,
 * when a function or a variable is first asked of it in that device's context. */
#include "double.h"

#include <stdio.h>
#include <stdlib.h>

static bool runs_on(const Cubin *cubin, const Gpu *gpu) {
    if (cubin->arch_specific) return gpu->capability == cubin->capability;
    return gpu->capability / 10 == cubin->capability / 10 && gpu->capability >= cubin->capability;
}

/* Loads a module into `context`, or with none a library, which must suit some GPU. */
static CUresult load(const void *image, Context *context, Library **loaded) {
    Cubin cubin;
    REQUIRE(image, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(read_cubin(image, &cubin), CUDA_ERROR_INVALID_IMAGE);
    REQUIRE(cubin.toolkit_major <= driver.version / 1000, CUDA_ERROR_INVALID_IMAGE);
    bool runs = false;
    for (CUdevice device = 0; device < driver.gpu_count; device++)
        if (!context || context->device == device) runs |= runs_on(&cubin, &driver.gpus[device]);
    REQUIRE(runs, CUDA_ERROR_NO_BINARY_FOR_GPU);

    Library *library = create(context ? MODULE : LIBRARY, sizeof *library, NULL, context);
    library->cubin = cubin;
    for (size_t index = 0; index < cubin.kernel_count; index++) {
        Kernel *kernel = create(KERNEL, sizeof *kernel, &library->object, NULL);
        kernel->library = library;
        kernel->info = &cubin.kernels[index];
        for (CUdevice device = 0; device < MAX_DEVICES; device++)
            kernel->settings[device] = UNSET;
        append(&library->kernels, kernel);
    }
    append(&driver.libraries, library);
    *loaded = library;
    return CUDA_SUCCESS;
}

static void unload(Library *library) {
    const char *name = library->cubin.kernel_count ? library->cubin.kernels[0].symbol : "no kernel";
    if (library->in_flight)
        violate("unloaded the library of %s with launches not yet synchronised", name);
    if (driver.captures.count) violate("unloaded the library of %s during a stream capture", name);
    release_allocations(NULL, library->object.handle);
    drop(&driver.libraries, library);
    library->object.destroyed = true;
}

static bool is_managed(const Library *library, const char *name) {
    for (size_t index = 0; index < library->cubin.variable_count; index++)
        if (!strcmp(library->cubin.variables[index].symbol, name))
            return library->cubin.variables[index].managed;
    return false;
}

/* With no context given, the copy on any device. */
static Allocation *find_copy(const Library *library, const char *name, const Context *context) {
    EACH (Allocation, copy, driver.allocations)
        if (copy->variable.library == library->object.handle &&
            (!context || copy->context == context) && !strcmp(copy->variable.symbol, name))
            return copy;
    return NULL;
}

static CUresult instantiate(Library *library, Context *context) {
    Object **instance = &library->instances[context->device];
    if (alive(*instance)) return CUDA_SUCCESS;
    REQUIRE(runs_on(&library->cubin, context->gpu), CUDA_ERROR_NO_BINARY_FOR_GPU);
    for (size_t index = 0; index < library->cubin.variable_count; index++) {
        const VariableInfo *info = &library->cubin.variables[index];
        if (info->managed && find_copy(library, info->symbol, NULL)) continue;
        Allocation *copy;
        TRY(allocate(context, info->size, VARIABLE, &copy));
        if (info->initial) memcpy((void *)copy->address, info->initial, info->size);
        copy->variable = (Variable){info->symbol, library->object.handle, copy->address, info->size,
                                    context->device};
    }
    *instance = create(INSTANCE, sizeof(Object), &library->object, context);
    return CUDA_SUCCESS;
}

CUresult load_function(Kernel *kernel, Context *context, Function **function) {
    TRY(instantiate(kernel->library, context));
    Function **slot = &kernel->functions[context->device];
    if (!*slot || !alive(&(*slot)->object)) {
        *slot = create(FUNCTION, sizeof(Function), &kernel->object, context);
        (*slot)->kernel = kernel;
        (*slot)->settings = UNSET;
    }
    *function = *slot;
    return CUDA_SUCCESS;
}

static CUresult get_function(CUfunction *handle, Kernel *kernel, Context *context) {
    Function *function;
    TRY(load_function(kernel, context, &function));
    *handle = function->object.handle;
    return CUDA_SUCCESS;
}

static Kernel *kernel_named(const Library *library, const char *name) {
    EACH (Kernel, kernel, library->kernels)
        if (!strcmp(kernel->info->symbol, name)) return kernel;
    return NULL;
}

static CUresult get_global(CUdeviceptr *address, size_t *size, Library *library, const char *name,
                           Context *context) {
    REQUIRE(address || size, CUDA_ERROR_INVALID_VALUE);
    TRY(instantiate(library, context));
    Allocation *copy = find_copy(library, name, is_managed(library, name) ? NULL : context);
    REQUIRE(copy, CUDA_ERROR_NOT_FOUND);
    if (address) *address = copy->address;
    if (size) *size = copy->size;
    return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary *handle, const void *image, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options,
                           void **values, unsigned count) {
    ENTER();
    Library *library;
    TRY(load(image, NULL, &library));
    *handle = library->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetModule(CUmodule *module, CUlibrary handle) {
    ENTER_CONTEXT();
    Library *library = find(handle, LIBRARY);
    REQUIRE(library, CUDA_ERROR_INVALID_HANDLE);
    TRY(instantiate(library, context));
    *module = library->instances[context->device]->handle;
    return CUDA_SUCCESS;
}

/* A module of this context: one that was loaded as such, or a library's. */
static Library *find_module(CUmodule handle, const Context *context) {
    Object *found = find(handle, MODULE) ?: find(handle, INSTANCE);
    if (!found || found->context != context) return NULL;
    return (Library *)(found->kind == INSTANCE ? found->parent : found);
}

CUresult cuLibraryUnload(CUlibrary handle) {
    ENTER();
    Library *library = find(handle, LIBRARY);
    REQUIRE(library, CUDA_ERROR_INVALID_VALUE);
    unload(library);
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *found, CUlibrary handle, const char *name) {
    ENTER();
    Library *library = find(handle, LIBRARY);
    REQUIRE(library, CUDA_ERROR_INVALID_HANDLE);
    Kernel *kernel = kernel_named(library, name);
    REQUIRE(kernel, CUDA_ERROR_NOT_FOUND);
    *found = kernel->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetGlobal(CUdeviceptr *address, size_t *size, CUlibrary handle,
                            const char *name) {
    ENTER_CONTEXT();
    Library *library = find(handle, LIBRARY);
    REQUIRE(library, CUDA_ERROR_INVALID_HANDLE);
    /* cuda.h does not say whether this finds managed variables too, so none may rely on that. */
    REQUIRE(!is_managed(library, name), CUDA_ERROR_NOT_FOUND);
    return get_global(address, size, library, name, context);
}

CUresult cuLibraryGetManaged(CUdeviceptr *address, size_t *size, CUlibrary handle,
                             const char *name) {
    ENTER_CONTEXT();
    Library *library = find(handle, LIBRARY);
    REQUIRE(library, CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(is_managed(library, name), CUDA_ERROR_NOT_FOUND);
    return get_global(address, size, library, name, context);
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel handle) {
    ENTER_CONTEXT();
    Kernel *kernel = find(handle, KERNEL);
    REQUIRE(kernel, CUDA_ERROR_INVALID_HANDLE);
    return get_function(function, kernel, context);
}

CUresult cuModuleLoadData(CUmodule *handle, const void *image) {
    ENTER_CONTEXT();
    Library *module;
    TRY(load(image, context, &module));
    *handle = module->object.handle;
    return instantiate(module, context);
}

CUresult cuModuleLoad(CUmodule *handle, const char *path) {
    static __thread char *image;
    size_t size = 0;
    FILE *file = fopen(path, "rb");
    if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
    image = realloc(image, size = (fseek(file, 0, SEEK_END), ftell(file)));
    rewind(file);
    bool whole = fread(image, 1, size, file) == size;
    return fclose(file) || !whole ? CUDA_ERROR_INVALID_IMAGE : cuModuleLoadData(handle, image);
}

CUresult cuModuleUnload(CUmodule handle) {
    ENTER_CONTEXT();
    Library *module = find(handle, MODULE);
    REQUIRE(module, CUDA_ERROR_INVALID_VALUE);
    unload(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name) {
    ENTER_CONTEXT();
    Library *module = find_module(handle, context);
    REQUIRE(module, CUDA_ERROR_INVALID_HANDLE);
    Kernel *kernel = kernel_named(module, name);
    REQUIRE(kernel, CUDA_ERROR_NOT_FOUND);
    return get_function(function, kernel, context);
}

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *size, CUmodule handle, const char *name) {
    ENTER_CONTEXT();
    Library *module = find_module(handle, context);
    REQUIRE(module, CUDA_ERROR_INVALID_HANDLE);
    return get_global(address, size, module, name, context);
}
