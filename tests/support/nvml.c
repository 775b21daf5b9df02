/* A stand-in for libnvidia-ml.so.1, for driving the real pynvml with no GPU.
 *
 * GPU N is the folder $STAND_IN_NVML/gpuN, and each of its values is a small file, read on every call.
 * A file may instead hold "error CODE" or "hang"; a missing one is "not supported". A file named
 * "every_call" does the same to all calls. A process is a file PID_MIB in compute/, graphics/ or mps/:
 * it is listed while somebody holds flock on it, and afterwards too while "slow_release" exists.
 * With "release_ms", its memory stays in use, unlisted, for that long after a call first finds it dead.
 * The driver's own "pid_offset" is added to listed PIDs, as an old driver lists a container's under the host's.
 * While a GPU has the file "listings", each list of its processes adds the first letter of its kind to that.
 */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, MAX_PROCESSES = 64, TEXT = 96, PATH = 1024 };
typedef unsigned long long u64;
typedef struct { unsigned pid; u64 memory; unsigned instance[2]; } Process;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;
typedef struct { unsigned pid; u64 time; unsigned percent[4]; } Use;
typedef struct { unsigned id, scope; long long time, latency; unsigned type, code; u64 value; } Field;
typedef struct { long gpu; u64 type, data; unsigned instance[2]; } Event;
typedef struct { char legacy[16]; unsigned numbers[5]; char bus_id[32]; } Pci;

/* A handle is the GPU's index plus one. Handle 0 is the driver itself. */
static char *path_of(char *path, long gpu, const char *name) {
    const char *root = getenv("STAND_IN_NVML");
    if (gpu) snprintf(path, PATH, "%s/gpu%ld/%s", root, gpu - 1, name);
    else snprintf(path, PATH, "%s/%s", root, name);
    return path;
}

static int read_file(long gpu, const char *name, char *text) {
    char path[PATH];
    for (;; usleep(10000)) {
        FILE *file = fopen(path_of(path, gpu, name), "r");
        if (!file) return NOT_SUPPORTED;
        text[fread(text, 1, TEXT - 1, file)] = 0;
        fclose(file);
        if (strcmp(text, "hang")) return strncmp(text, "error ", 6) ? OK : atoi(text + 6);
    }
}

static int value(long gpu, const char *name, char *text) {
    int code = read_file(gpu, "every_call", text);
    return code == OK || code == NOT_SUPPORTED ? read_file(gpu, name, text) : code;
}

static int number(long gpu, const char *name, unsigned *result) {
    char text[TEXT];
    int code = value(gpu, name, text);
    if (code == OK) *result = strtoul(text, NULL, 10);
    return code;
}

/* A death is dated by a file, so that every process that loads this library agrees on it. */
static double dead_for_ms(const char *death) {
    struct stat status;
    struct timespec now;
    if (stat(death, &status) != 0) return close(open(death, O_CREAT | O_WRONLY, 0644)), 0;
    clock_gettime(CLOCK_REALTIME, &now);
    return (now.tv_sec - status.st_mtim.tv_sec) * 1e3 + (now.tv_nsec - status.st_mtim.tv_nsec) / 1e6;
}

/* The processes that are listed, and if asked also the dead ones whose memory is not back yet. */
static unsigned scan(long gpu, const char *kind, Process *found, int with_unreleased) {
    char path[PATH], name[PATH / 2];
    unsigned count = 0, pid, mib, release_ms = 0;
    number(gpu, "release_ms", &release_ms);
    int slow = access(path_of(path, gpu, "slow_release"), F_OK) == 0;
    DIR *folder = opendir(path_of(path, gpu, kind));
    for (struct dirent *entry; folder && count < MAX_PROCESSES && (entry = readdir(folder));) {
        if (sscanf(entry->d_name, "%u_%u", &pid, &mib) != 2) continue;
        int file = openat(dirfd(folder), entry->d_name, O_RDONLY);
        if (file < 0) continue;
        int alive = flock(file, LOCK_SH | LOCK_NB) != 0;
        close(file);
        snprintf(name, sizeof name, "died_%s_%s", kind, entry->d_name);
        if (alive) unlink(path_of(path, gpu, name));
        int unreleased = !alive && dead_for_ms(path_of(path, gpu, name)) < release_ms;
        if (alive || slow || (unreleased && with_unreleased)) found[count++] = (Process){pid, (u64)mib << 20, {0}};
    }
    if (folder) closedir(folder);
    return count;
}

static int list(long gpu, const char *kind, unsigned *room, Process *result) {
    char text[TEXT], path[PATH];
    Process found[MAX_PROCESSES];
    int code = value(gpu, "lists", text);
    if (code != OK) return code;
    unsigned count = scan(gpu, kind, found, 0), fits = count <= *room, offset = 0;
    *room = count;
    number(0, "pid_offset", &offset);
    for (unsigned index = 0; index < count; index++) found[index].pid += offset;
    int tally = fits ? open(path_of(path, gpu, "listings"), O_WRONLY | O_APPEND) : -1;
    if (tally >= 0) write(tally, kind, 1), close(tally);
    if (fits && count) memcpy(result, found, count * sizeof *found);
    return fits ? OK : INSUFFICIENT_SIZE;
}

/* As the real library keeps a GPU's device file open from the first handle until shutdown. */
static int attached[MAX_PROCESSES];

int nvmlInitWithFlags(unsigned flags) { return number(0, "init", &flags); }

int nvmlShutdown(void) {
    for (int index = 0; index < MAX_PROCESSES; attached[index++] = 0)
        if (attached[index]) close(attached[index]);
    return OK;
}

/* "process_utilization" holds "PID PERCENT", or nothing if no kernel has run. */
int nvmlDeviceGetProcessUtilization(long gpu, Use *use, unsigned *count, u64 since) {
    char text[TEXT];
    Use found = {0};
    int code = value(gpu, "process_utilization", text);
    if (code != OK) return code;
    if (sscanf(text, "%u %u", &found.pid, &found.percent[0]) != 2) return NOT_FOUND;
    *count = 1;
    if (use) *use = found;
    return use ? OK : INSUFFICIENT_SIZE;
}

int nvmlDeviceGetCount_v2(unsigned *count) { return number(0, "count", count); }
int nvmlDeviceGetUUID(long gpu, char *text, unsigned size) { return value(gpu, "uuid", text); }
int nvmlDeviceGetName(long gpu, char *text, unsigned size) { return value(gpu, "name", text); }
int nvmlDeviceGetMinorNumber(long gpu, unsigned *minor) { return number(gpu, "minor", minor); }
int nvmlDeviceGetComputeMode(long gpu, unsigned *mode) { return number(gpu, "compute_mode", mode); }
int nvmlDeviceGetMigMode(long gpu, unsigned *now, unsigned *next) { return number(gpu, "mig", now); }
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *rates) { return number(gpu, "utilization", rates); }
int nvmlDeviceGetComputeRunningProcesses_v3(long gpu, unsigned *n, Process *p) { return list(gpu, "compute", n, p); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(long gpu, unsigned *n, Process *p) { return list(gpu, "graphics", n, p); }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(long gpu, unsigned *n, Process *p) { return list(gpu, "mps", n, p); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    char text[TEXT], path[PATH];
    *handle = index + 1;
    if (!attached[index]) attached[index] = open(path_of(path, *handle, "device"), O_CREAT | O_RDONLY, 0644);
    return value(*handle, "uuid", text);
}

int nvmlDeviceGetPciInfo_v3(long gpu, Pci *pci) {
    char text[TEXT];
    int code = value(gpu, "pci", text);
    if (code == OK) snprintf(pci->bus_id, sizeof pci->bus_id, "%.31s", text);
    return code;
}

int nvmlDeviceGetMemoryInfo_v2(long gpu, Memory *memory) {
    static const char *kinds[] = {"compute", "graphics", "mps"};
    Process found[MAX_PROCESSES];
    unsigned unlisted_mib;
    int code = number(gpu, "unlisted_mib", &unlisted_mib);
    if (code != OK) return code;
    memory->used = (u64)unlisted_mib << 20;
    for (int kind = 0; kind < 3; kind++)
        for (unsigned left = scan(gpu, kinds[kind], found, 1); left--;) memory->used += found[left].memory;
    memory->total = 80ULL << 30;
    memory->reserved = 500ULL << 20;
    memory->free = memory->total - memory->reserved - memory->used;
    return OK;
}

/* Health. */

static int wide(long gpu, const char *name, u64 *result) {
    unsigned narrow;
    int code = number(gpu, name, &narrow);
    if (code == OK) *result = narrow;
    return code;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) { return strcpy(text, "580.65.06"), OK; }
int nvmlDeviceGetSerial(long gpu, char *text, unsigned size) { return value(gpu, "serial", text); }
int nvmlDeviceGetTemperature(long gpu, int sensor, unsigned *c) { return number(gpu, "temperature", c); }
int nvmlDeviceGetClockInfo(long gpu, int kind, unsigned *mhz) { return number(gpu, "clock", mhz); }
int nvmlDeviceGetMaxClockInfo(long gpu, int kind, unsigned *mhz) { return number(gpu, "max_clock", mhz); }
int nvmlDeviceGetNumGpuCores(long gpu, unsigned *cores) { return number(gpu, "cores", cores); }
int nvmlDeviceGetMaxPcieLinkGeneration(long gpu, unsigned *n) { return number(gpu, "pcie_generation", n); }
int nvmlDeviceGetCurrPcieLinkWidth(long gpu, unsigned *lanes) { return number(gpu, "pcie_lanes", lanes); }
int nvmlDeviceGetCurrentClocksEventReasons(long gpu, u64 *bits) { return wide(gpu, "clock_reasons", bits); }
int nvmlDeviceGetSupportedEventTypes(long gpu, u64 *types) { return wide(gpu, "event_types", types); }

int nvmlDeviceGetTotalEccErrors(long gpu, int uncorrected, int lifetime, u64 *count) {
    return uncorrected ? wide(gpu, lifetime ? "ecc_lifetime" : "ecc_volatile", count) : NOT_SUPPORTED;
}

int nvmlDeviceGetRemappedRows(long gpu, unsigned *corrected, unsigned *others, unsigned *pending, unsigned *failed) {
    return number(gpu, "remap_failed", failed), number(gpu, "remap_pending", pending);
}

int nvmlDeviceGetFieldValues(long gpu, int count, Field *field) {
    field->code = field->id == 230 ? wide(gpu, "recovery_action", &field->value) : NOT_SUPPORTED;
    return OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    char text[TEXT];
    for (*handle = 1; read_file(*handle, "uuid", text) == OK; ++*handle)
        if (!strcmp(text, uuid)) return OK;
    return NOT_FOUND;
}

/* An event set holds the GPU that it listens to. The file "xid" is delivered once. */
int nvmlEventSetCreate(long **set) { return *set = calloc(1, sizeof **set), OK; }
int nvmlEventSetFree(long *set) { return free(set), OK; }
int nvmlDeviceRegisterEvents(long gpu, u64 types, long *set) { return *set = gpu, OK; }

int nvmlEventSetWait_v2(long *set, Event *event, unsigned milliseconds) {
    char path[PATH];
    if (wide(*set, "xid", &event->data) != OK) return TIMEOUT;
    return unlink(path_of(path, *set, "xid")), OK;
}
