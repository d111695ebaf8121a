/* The calls that a CUDA program makes. Device memory is a memfd that the process does not map. */
#include "process.h"
#include <sys/mman.h>
#include <time.h>

#define CONTEXT_MAPPING (2 << 20)

/* The real library has this text too, and it tells the version of a file with any name. */
const char profiles[] = "/usr/share/nvidia/nvidia-application-profiles-" VERSION "-rc";

pthread_mutex_t api = PTHREAD_MUTEX_INITIALIZER;
int init_result = -1, is_in_job, uses_ipc, has_exported, has_managed;
/* For each ordinal, its place in the mailbox. CUDA_VISIBLE_DEVICES can hide some. */
static int visible, place[GPUS];
__thread int current;
static char *context_mapping[GPUS];

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

/* ENXIO means that the node is there and the cgroup allows it. */
int open_error(const char *path) {
    int fd = open(path, O_RDWR);
    return fd < 0 ? errno : close(fd);
}

static const char *node_of(int minor) {
    static __thread char path[32];
    snprintf(path, sizeof path, "/dev/nvidia%d", minor);
    return path;
}

int gpu_open_error(int minor) { return open_error(node_of(minor)); }

/* That node is usually /dev/zero by another name, so that a mapping shows as the real one does. */
static void *map_uvm(void *where, size_t size) {
    int fd = open("/dev/nvidia-uvm", O_RDWR), flags = MAP_PRIVATE | (where ? MAP_FIXED : 0);
    void *mapped = mmap(where, size, PROT_READ | PROT_WRITE, flags | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
    close(fd);
    madvise(mapped, size, MADV_DONTFORK);
    return mapped;
}

static void attach_context(int i) {
    int fd = memfd_create("device memory", MFD_CLOEXEC);
    dup3(fd, FIRST_DEVICE_FD + i, O_CLOEXEC);
    close(fd);
    /* With a gap, so that the mappings of two contexts do not merge. */
    if (!context_mapping[i])
        context_mapping[i] = mmap(0, 2 * CONTEXT_MAPPING, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    map_uvm(context_mapping[i], CONTEXT_MAPPING);
}

void hold_devices(void) {
    if (MAILBOX->count)
        hold("/dev/nvidiactl");
    for (int i = 0; i < MAILBOX->count; i++) {
        hold(node_of(MAILBOX->gpu[i]));
        if (MAILBOX->has_context[i])
            attach_context(i);
    }
}

/* NVML's files too, as the real driver does since 570. It knows nothing of other devices. */
void release_devices(void) {
    DIR *table = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(table));) {
        char path[64] = "";
        if (readlinkat(dirfd(table), entry->d_name, path, sizeof path - 1) > 0 &&
            !strncmp(path, "/dev/nvidia", 11) && path[11] != '-')
            close(atoi(entry->d_name));
    }
    closedir(table);
    for (int i = 0; i < MAILBOX->count; i++)
        if (MAILBOX->has_context[i]) {
            close(FIRST_DEVICE_FD + i);
            int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
            mmap(context_mapping[i], CONTEXT_MAPPING, PROT_NONE, flags, -1, 0);
        }
}

/* A forked child keeps the device files, and can neither use CUDA nor answer a checkpoint call. */
static void forked(void) {
    init_result = 3;
    api = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    MAILBOX->magic = 0;
}

static void choose_visible(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (; !list && visible < MAILBOX->count; visible++)
        place[visible] = visible;
    for (char *end; list && visible < GPUS; list = *end ? end + 1 : 0) {
        long index = strtol(list, &end, 10);
        if (end == list || index < 0 || index >= MAILBOX->count)
            break;
        place[visible++] = index;
    }
}

/* It takes seconds and starts the restore thread, even when it fails. */
static int initialise(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    if (mmap(MAILBOX, sizeof *MAILBOX, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED)
        _exit(70);
    MAILBOX->magic = MAGIC;
    pthread_atfork(0, 0, forked);
    start_restore_thread();
    const char *job = RELEASE >= 590 ? getenv(JOB_VARIABLE) : 0, *given = getenv("FAKE_CUINIT_MS");
    if (job && open(job, O_RDWR | O_CLOEXEC) < 0)
        return 304;
    is_in_job = job != 0;
    for (int index = 0; index < GPUS; index++)
        if (gpu_open_error(MINOR_AT(index)) == ENXIO)
            MAILBOX->gpu[MAILBOX->count++] = MINOR_AT(index);
    choose_visible();
    hold_devices();
    usleep(1000 * (given ? atoi(given) : setting("init-milliseconds", 2000)));
    return visible ? 0 : 100;
}

int cuInit(unsigned flags) {
    pthread_mutex_lock(&api);
    if (init_result < 0)
        init_result = initialise();
    pthread_mutex_unlock(&api);
    return flags ? 1 : init_result;
}

/* While the process is locked, calls wait here. */
static int enter(void) {
    pthread_mutex_lock(&api);
    return init_result == 0;
}

static int leave(int is_done) {
    pthread_mutex_unlock(&api);
    return is_done ? 0 : init_result ? 3 : 1;
}

static int enter_context(void) { return enter() && MAILBOX->has_context[current]; }

int cuDeviceGetCount(int *count) {
    *count = visible;
    return leave(enter());
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return leave(enter() && ordinal < visible);
}

int cuDevicePrimaryCtxRetain(intptr_t *context, int ordinal) {
    if (!enter() || ordinal >= visible)
        return leave(0);
    if (!MAILBOX->has_context[place[ordinal]])
        attach_context(place[ordinal]);
    MAILBOX->has_context[place[ordinal]] = 1;
    *context = place[ordinal] + 1;
    return leave(1);
}

int cuCtxSetCurrent(intptr_t context) {
    current = context - 1;
    return 0;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int ordinal) {
    int is_known = enter() && ordinal < visible;
    memset(uuid, 0, 16);
    uuid[15] = is_known ? MAILBOX->gpu[place[ordinal]] : 0;
    return leave(is_known);
}

/* A device pointer is the owner's pid, if that is another process, a place and an offset. */
int cuMemAlloc_v2(uint64_t *pointer, size_t size) {
    if (!enter_context() || MAILBOX->held[current] + size > GPU_BYTES)
        return leave(0);
    *pointer = (uint64_t)current << 32 | MAILBOX->held[current];
    MAILBOX->held[current] += size;
    return leave(!ftruncate(FIRST_DEVICE_FD + current, MAILBOX->held[current]));
}

int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t size) {
    int fd = FIRST_DEVICE_FD + (to >> 32);
    return leave(enter_context() && pwrite(fd, from, size, (uint32_t)to) == (ssize_t)size);
}

int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t size) {
    char path[50];
    int is_in = enter_context(), owner = from >> 40 ? (int)(from >> 40) : getpid();
    snprintf(path, sizeof path, "/proc/%d/fd/%d", owner, FIRST_DEVICE_FD + (uint8_t)(from >> 32));
    int fd = open(path, O_RDONLY), is_read = pread(fd, to, size, (uint32_t)from) == (ssize_t)size;
    close(fd);
    return leave(is_in && is_read);
}

/* Only zeros, which a memfd has already. */
int cuMemsetD8_v2(uint64_t to, unsigned char value, size_t size) {
    int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, fd = FIRST_DEVICE_FD + (to >> 32);
    return leave(enter_context() && !value && !fallocate(fd, mode, (uint32_t)to, size));
}

/* Pinned memory is shared and anonymous, and all there at once. */
int cuMemHostAlloc(void **pointer, size_t size, unsigned flags) {
    int is_in = enter_context(), kind = MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE;
    *pointer = mmap(0, size, PROT_READ | PROT_WRITE, kind, -1, 0);
    return leave(is_in && *pointer != MAP_FAILED);
}

int cuMemAllocManaged(void **pointer, size_t size, unsigned flags) {
    has_managed = enter_context();
    *pointer = map_uvm(0, size);
    return leave(has_managed && *pointer != MAP_FAILED);
}

int cuModuleLoadData(void **module, const void *image) { return leave(enter_context()); }
int cuModuleGetFunction(void **function, void *module, const char *name) { return leave(enter_context()); }

/* Any kernel runs for as many nanoseconds as its first argument says. */
int cuLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, void *stream, void **arguments, void **extra) {
    int is_in = enter_context();
    MAILBOX->busy_until = now() + *(uint64_t *)arguments[0] / 1000000;
    return leave(is_in);
}

struct handle {
    uint64_t pointer, unused[7];
};

int cuIpcGetMemHandle(struct handle *handle, uint64_t pointer) {
    handle->pointer = (uint64_t)getpid() << 40 | pointer;
    return leave(enter_context() && (uses_ipc = 1));
}

int cuIpcOpenMemHandle_v2(uint64_t *pointer, struct handle handle, unsigned flags) {
    *pointer = handle.pointer;
    return leave(enter_context() && (uses_ipc = 1));
}

/* Virtual memory. Only the last allocation can be released, and mapped at its old address again. */
int cuMemAddressReserve(uint64_t *pointer, size_t size, size_t alignment, uint64_t wanted, uint64_t flags) {
    int is_in = enter_context();
    *pointer = (uint64_t)current << 32 | MAILBOX->held[current];
    return leave(is_in);
}

int cuMemCreate(uint64_t *allocation, size_t size, const void *properties, uint64_t flags) {
    return size % (2 << 20) ? 1 : cuMemAlloc_v2(allocation, size);
}

int cuMemMap(uint64_t pointer, size_t size, size_t offset, uint64_t allocation, uint64_t flags) {
    return leave(enter_context() && pointer == allocation);
}

int cuMemSetAccess(uint64_t pointer, size_t size, const void *access, size_t count) {
    return leave(enter_context());
}

int cuMemUnmap(uint64_t pointer, size_t size) {
    return leave(enter_context() && (uint32_t)pointer + size == MAILBOX->held[current]);
}

int cuMemRelease(uint64_t allocation) {
    if (!enter_context())
        return leave(0);
    MAILBOX->held[current] = (uint32_t)allocation;
    return leave(!ftruncate(FIRST_DEVICE_FD + current, MAILBOX->held[current]));
}

int cuCtxSynchronize(void) { return leave(enter_context()); }

/* Once the descriptor is closed, nothing shows from outside that memory was exported. */
int cuMemExportToShareableHandle(int *fd, uint64_t allocation, int kind, uint64_t flags) {
    return leave(enter_context() && (*fd = hold("/dev/nvidiactl")) >= 0 && (has_exported = 1));
}

int cuMemImportFromShareableHandle(uint64_t *allocation, void *fd, int kind) {
    return leave(enter_context() && (has_exported = 1));
}

int cuMulticastCreate(uint64_t *object, const void *properties) {
    return leave(enter_context() && (has_exported = 1));
}
