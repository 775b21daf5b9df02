/* A stand-in for as much of libcuda.so.1 as a pulse and the self-test use, on the GPUs of nvml.c.
 *
 * The one GPU in CUDA_VISIBLE_DEVICES is named by UUID. Its files "cuda_init" and "cuda_context" may hold
 * "error CODE", with one of CUDA's codes, or "hang".
 */
#include "nvml.c"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, SYSTEM_NOT_READY = 802, CONTEXT_MIB = 300 };
static long visible;
static int context = -1;
static unsigned held_mib;
static char context_path[PATH];

static int trouble(const char *name) {
    char text[TEXT];
    int code = read_file(visible, name, text);
    return code == NOT_SUPPORTED ? OK : code;
}

static void open_profiles(const char *above, const char *name) {
    char path[PATH];
    snprintf(path, PATH, "%s/%s/nvidia-application-profiles-rc.d", above, name);
    DIR *folder = opendir(path);
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        if (entry->d_name[0] != '.') close(openat(dirfd(folder), entry->d_name, O_RDONLY));
    if (folder) closedir(folder);
}

/* Unlike nvmlDeviceGetHandleByUUID, this touches no other GPU, which might hang. */
int cuInit(unsigned flags) {
    char text[TEXT];
    open_profiles(getenv("HOME") ?: "", ".nv");
    open_profiles("/etc", "nvidia");
    for (visible = 1; read_file(visible, "uuid", text) == OK; visible++)
        if (!strcmp(text, getenv("CUDA_VISIBLE_DEVICES"))) return trouble("cuda_init");
    return NO_DEVICE;
}

int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    Memory memory;
    nvmlDeviceGetMemoryInfo_v2(visible, &memory);
    return *total = memory.total, *free = memory.used < memory.total ? memory.free : 0, OK;
}

/* A process's memory is one locked file, whose name gives the size. */
int cuMemAlloc_v2(u64 *address, size_t size) {
    char name[TEXT], larger[PATH];
    size_t free, total;
    cuMemGetInfo_v2(&free, &total);
    if (size > free) return OUT_OF_MEMORY;
    snprintf(name, sizeof name, "compute/%d_%u", getpid(), held_mib += size >> 20);
    path_of(larger, visible, name);
    if (context < 0) flock(context = open(larger, O_CREAT | O_WRONLY, 0644), LOCK_EX);
    else rename(context_path, larger);
    return strcpy(context_path, larger), *address = 1ULL << 40, OK;
}

int cuDevicePrimaryCtxRetain(u64 *handle, int device) {
    int code = trouble("cuda_context");
    return code != OK ? code : cuMemAlloc_v2(handle, (size_t)CONTEXT_MIB << 20);
}

int cuDevicePrimaryCtxRelease_v2(int device) { return unlink(context_path), close(context), OK; }

int cuGetErrorName(int code, const char **name) {
    *name = code == SYSTEM_NOT_READY ? "CUDA_ERROR_SYSTEM_NOT_READY" : NULL;
    return *name ? OK : 1;
}

int cuCtxSetCurrent(u64 handle) { return handle == 1ULL << 40 ? OK : INVALID_VALUE; }
int cuMemAllocHost_v2(void **address, size_t size) { return *address = &context, OK; }
int cuMemsetD32_v2(u64 address, unsigned value, size_t count) { return address == 1ULL << 40 ? OK : INVALID_VALUE; }
int cuModuleLoadData(void **module, const char *text) { return *module = strstr(text, ".entry multiply"), OK; }
int cuModuleGetFunction(void **kernel, void *module, const char *name) { return (*kernel = module) ? OK : INVALID_VALUE; }
int cuCtxSynchronize(void) { return usleep(1000), OK; }

int cuLaunchKernel(void *kernel, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz,
                   unsigned shared, void *stream, u64 **parameters, void **extra) {
    int sound = kernel && x * tx == 2048 && y * ty == 2048 && z * tz == 1 && !stream && !extra;
    return sound && *parameters[0] == 1ULL << 40 && *parameters[1] == 1ULL << 40 ? OK : INVALID_VALUE;
}
