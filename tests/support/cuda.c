/* A stand-in for libcuda.so.1, on the GPUs of nvml.c: enough of the driver's API for `sublet selftest`.
 * Like the real one, cuInit first opens every file in the user's folder of profiles.
 */
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, PATH = 1024, CONTEXT_MIB = 100 };
typedef unsigned long long u64;
static long gpu;
static void *nvml;
static unsigned held_mib;
static int held = -1;

int cuInit(unsigned flags) {
    char path[PATH];
    snprintf(path, PATH, "%s/.nv/nvidia-application-profiles-rc.d", getenv("HOME"));
    DIR *folder = opendir(path);
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        if (entry->d_name[0] != '.') close(openat(dirfd(folder), entry->d_name, O_RDONLY));
    if (folder) closedir(folder);
    nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    int (*by_uuid)(const char *, long *) = dlsym(nvml, "nvmlDeviceGetHandleByUUID");
    return by_uuid(getenv("CUDA_VISIBLE_DEVICES") ?: "", &gpu) ? NO_DEVICE : OK;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    u64 memory[5];
    ((int (*)(long, u64 *))dlsym(nvml, "nvmlDeviceGetMemoryInfo_v2"))(gpu, memory);
    return *total = memory[1], *free = memory[3], OK;
}

/* A process's memory is one locked file, whose name gives the size. */
int cuMemAlloc_v2(u64 *address, size_t size) {
    char before[PATH], after[PATH];
    size_t free, total;
    cuMemGetInfo_v2(&free, &total);
    if (size > free) return OUT_OF_MEMORY;
    snprintf(before, PATH, "%s/gpu%ld/compute/%d_%u", getenv("STAND_IN_NVML"), gpu - 1, getpid(), held_mib);
    held_mib += size >> 20;
    snprintf(after, PATH, "%s/gpu%ld/compute/%d_%u", getenv("STAND_IN_NVML"), gpu - 1, getpid(), held_mib);
    if (held < 0) flock(held = open(before, O_CREAT | O_WRONLY, 0644), LOCK_EX);
    return *address = 1ULL << 40, rename(before, after) ? INVALID_VALUE : OK;
}

int cuDeviceGet(int *device, int index) { return *device = index, OK; }
int cuDevicePrimaryCtxRetain(u64 *context, int device) { return cuMemAlloc_v2(context, (size_t)CONTEXT_MIB << 20); }
int cuCtxSetCurrent(u64 context) { return context == 1ULL << 40 ? OK : INVALID_VALUE; }
int cuMemAllocHost_v2(void **address, size_t size) { return *address = &held, OK; }
int cuMemsetD32_v2(u64 address, unsigned value, size_t count) { return address == 1ULL << 40 ? OK : INVALID_VALUE; }
int cuModuleLoadData(void **module, const char *text) { return *module = strstr(text, ".entry multiply"), OK; }
int cuModuleGetFunction(void **kernel, void *module, const char *name) { return (*kernel = module) ? OK : INVALID_VALUE; }
int cuCtxSynchronize(void) { return usleep(1000), OK; }
int cuGetErrorName(int code, const char **name) { return *name = "CUDA_ERROR", OK; }

int cuLaunchKernel(void *kernel, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz,
                   unsigned shared, void *stream, u64 **parameters, void **extra) {
    int sound = kernel && x * tx == 2048 && y * ty == 2048 && z * tz == 1 && !stream && !extra;
    return sound && *parameters[0] == 1ULL << 40 && *parameters[1] == 1ULL << 40 ? OK : INVALID_VALUE;
}
