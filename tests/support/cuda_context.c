/* A stand-in for as much of libcuda.so.1 as makes a context, on the GPUs of nvml.c.
 *
 * The one GPU in CUDA_VISIBLE_DEVICES is named by UUID. Its files "cuda_init" and "cuda_context" may hold
 * "error CODE", with one of CUDA's codes, or "hang".
 */
#include "nvml.c"

enum { NO_DEVICE = 100, SYSTEM_NOT_READY = 802 };
static long visible;
static int context;
static char context_path[PATH];

static int trouble(const char *name) {
    char text[TEXT];
    int code = read_file(visible, name, text);
    return code == NOT_SUPPORTED ? OK : code;
}

/* Unlike nvmlDeviceGetHandleByUUID, this touches no other GPU, which might hang. */
int cuInit(unsigned flags) {
    char text[TEXT];
    for (visible = 1; read_file(visible, "uuid", text) == OK; visible++)
        if (!strcmp(text, getenv("CUDA_VISIBLE_DEVICES"))) return trouble("cuda_init");
    return NO_DEVICE;
}

int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }

int cuDevicePrimaryCtxRetain(void **handle, int device) {
    char name[TEXT];
    int code = trouble("cuda_context");
    if (code != OK) return code;
    snprintf(name, sizeof name, "compute/%d_300", getpid());
    context = open(path_of(context_path, visible, name), O_CREAT | O_WRONLY, 0644);
    return flock(context, LOCK_EX), OK;
}

int cuDevicePrimaryCtxRelease_v2(int device) { return unlink(context_path), close(context), OK; }

int cuGetErrorName(int code, const char **name) {
    *name = code == SYSTEM_NOT_READY ? "CUDA_ERROR_SYSTEM_NOT_READY" : NULL;
    return *name ? OK : 1;
}
