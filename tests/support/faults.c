/* Preloaded, this makes an executor's and its keepers' file and socket calls fail at random.
 *
 * LD_FAULTS_FILE names a file of five 32-bit numbers, which the test and every such process share: the chance of
 * a failure in a million; how many calls have been failed with EMFILE, ENOSPC and EIO; and how many were made.
 * LD_FAULTS_SEED seeds the mixed.
 * The variables begin with LD_, since those are the ones that a keeper is given. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FEW_DESCRIPTORS = 1, NO_SPACE = 2, BAD_IO = 4 };
static const int errors[] = {EMFILE, ENOSPC, EIO};
static uint32_t *shared;
static uint64_t seed;

__attribute__((constructor)) static void start(int count, char **arguments) {
    for (int i = 0; i < count; i++)
        if (!strcmp(arguments[i], "sublet_executor") || strstr(arguments[i], "sublet_executor.keeper.main")) {
            int file = syscall(SYS_openat, AT_FDCWD, getenv("LD_FAULTS_FILE"), O_RDWR);
            shared = mmap(NULL, 20, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
            seed = strtoull(getenv("LD_FAULTS_SEED"), NULL, 10) << 32;
            close(file);
        }
}

/* Whether this call fails, with one of the errors that it can have. The generator is SplitMix64. */
static int fails(int kinds) {
    if (!shared || !shared[0]) return 0;
    uint64_t mixed = (seed + __atomic_add_fetch(&shared[4], 1, __ATOMIC_RELAXED)) * 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    mixed ^= mixed >> 31;
    if (mixed % 1000000 >= shared[0]) return 0;
    int kind = (mixed >> 32) % 3;
    while (!(kinds & 1 << kind)) kind = (kind + 1) % 3;
    __atomic_add_fetch(&shared[1 + kind], 1, __ATOMIC_RELAXED);
    errno = errors[kind];
    return 1;
}

/* Programs are spared: a restarted process must get as far as Sublet, and a job must find its command. */
static int is_code(const char *path) {
    return strstr(path, ".py") || strstr(path, "/.venv") || strstr(path, "/bin/") || strstr(path, "/lib") ||
           strstr(path, "/services");
}

/* Pipes and event counters are the event loop's own plumbing, and cannot fail in these ways. */
static int is_file(int descriptor) {
    char link[32], path[4096] = {0};
    if (!shared || !shared[0]) return 0;
    sprintf(link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && path[0] == '/' && !is_code(path);
}

#define WRAP(type, name, parameters, arguments, condition, failure) \
    type name parameters {                                          \
        static type(*real) parameters;                              \
        if (!real) real = dlsym(RTLD_NEXT, #name);                  \
        return (condition) ? failure : real arguments;              \
    }

static int opening_fails(const char *path, int flags) {
    return !is_code(path) && fails(FEW_DESCRIPTORS | BAD_IO | (flags & O_CREAT ? NO_SPACE : 0));
}

int openat64(int folder, const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return opening_fails(path, flags) ? -1 : syscall(SYS_openat, folder, path, flags, mode);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return openat64(AT_FDCWD, path, flags, mode);
}

WRAP(DIR *, opendir, (const char *path), (path), opening_fails(path, 0), NULL)
WRAP(int, mkdir, (const char *path, mode_t mode), (path, mode), fails(NO_SPACE | BAD_IO), -1)
WRAP(int, rename, (const char *from, const char *to), (from, to), fails(NO_SPACE | BAD_IO), -1)
WRAP(int, unlink, (const char *path), (path), fails(BAD_IO), -1)
WRAP(int, rmdir, (const char *path), (path), fails(BAD_IO), -1)
WRAP(int, fsync, (int file), (file), fails(NO_SPACE | BAD_IO), -1)
WRAP(int, stat64, (const char *path, struct stat64 *to), (path, to), !is_code(path) && fails(BAD_IO), -1)
WRAP(int, lstat64, (const char *path, struct stat64 *to), (path, to), !is_code(path) && fails(BAD_IO), -1)
WRAP(ssize_t, read, (int file, void *to, size_t size), (file, to, size), is_file(file) && fails(BAD_IO), -1)
WRAP(ssize_t, write, (int file, const void *from, size_t size), (file, from, size),
     is_file(file) && fails(NO_SPACE | BAD_IO), -1)
WRAP(int, pipe2, (int ends[2], int flags), (ends, flags), fails(FEW_DESCRIPTORS), -1)
WRAP(int, socket, (int family, int type, int protocol), (family, type, protocol), fails(FEW_DESCRIPTORS), -1)
WRAP(int, socketpair, (int family, int type, int protocol, int ends[2]), (family, type, protocol, ends),
     fails(FEW_DESCRIPTORS), -1)
WRAP(int, accept4, (int sock, __SOCKADDR_ARG to, socklen_t *size, int flags), (sock, to, size, flags),
     fails(FEW_DESCRIPTORS), -1)
WRAP(int, bind, (int sock, __CONST_SOCKADDR_ARG to, socklen_t size), (sock, to, size), fails(NO_SPACE | BAD_IO), -1)
WRAP(int, connect, (int sock, __CONST_SOCKADDR_ARG to, socklen_t size), (sock, to, size), fails(BAD_IO), -1)
WRAP(ssize_t, send, (int sock, const void *from, size_t size, int flags), (sock, from, size, flags),
     fails(BAD_IO), -1)
WRAP(ssize_t, recv, (int sock, void *to, size_t size, int flags), (sock, to, size, flags), fails(BAD_IO), -1)
WRAP(ssize_t, sendmsg, (int sock, const struct msghdr *from, int flags), (sock, from, flags), fails(BAD_IO), -1)
WRAP(ssize_t, recvmsg, (int sock, struct msghdr *to, int flags), (sock, to, flags), fails(BAD_IO), -1)
