/* The half of libcuda that runs in a CUDA process: its device memory, and the thread that moves it. */
#include "mailbox.h"
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>

static pthread_mutex_t api = PTHREAD_MUTEX_INITIALIZER;
static int attached, undumpable, current;
/* Device memory is in no mapping of the process until a checkpoint copies it into one. */
static int device[GPUS];
static char *copy[GPUS];
/* Fixed, so that a process which shares this memory finds it again after a restore. */
#define FIRST_DEVICE_FD 700

/* The nodes have no driver behind them: ENXIO means that the node is there and the cgroup allows it. */
static int open_error(int minor) {
    char path[32];
    snprintf(path, sizeof path, "/dev/nvidia%d", minor);
    return open(path, O_RDWR) < 0 ? errno : 0;
}

static void hold_devices(void) {
    undumpable = syscall(SYS_userfaultfd, O_CLOEXEC | 1);
    if (undumpable < 0)
        _exit(70);
    for (int i = 0; i < MAILBOX->count; i++) {
        int fd = memfd_create("device memory", MFD_CLOEXEC);
        device[i] = dup3(fd, FIRST_DEVICE_FD + i, O_CLOEXEC);
        close(fd);
    }
}

static int checkpoint(void) {
    for (int i = 0; i < MAILBOX->count; i++) {
        size_t size = MAILBOX->held[i];
        copy[i] = mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (copy[i] == MAP_FAILED || pread(device[i], copy[i], size, 0) != (ssize_t)size)
            return 2;
        close(device[i]);
    }
    close(undumpable);
    return 0;
}

static int restore(const struct order *order) {
    int next[GPUS];
    for (int i = 0; i < MAILBOX->count; i++) {
        next[i] = order->pairs ? -1 : MAILBOX->gpu[i];
        for (int pair = 0; pair < order->pairs; pair++)
            if (order->old_gpu[pair] == MAILBOX->gpu[i])
                next[i] = order->new_gpu[pair];
        if (next[i] < 0)
            return 1;
        if (open_error(MAILBOX->gpu[i]) == ENOENT || open_error(next[i]) != ENXIO)
            return 801;
    }
    hold_devices();
    for (int i = 0; i < MAILBOX->count; i++) {
        size_t size = MAILBOX->held[i];
        if (pwrite(device[i], copy[i], size, 0) != (ssize_t)size)
            return 2;
        munmap(copy[i], size + 1);
        MAILBOX->gpu[i] = next[i];
    }
    return 0;
}

static int carry_out(const struct order *order) {
    static const int from[] = {[LOCK] = RUNNING, LOCKED, CHECKPOINTED, LOCKED};
    static const int to[] = {[LOCK] = LOCKED, CHECKPOINTED, LOCKED, RUNNING};
    int step = order->step, result = 0;
    if (step == STATE)
        return 0;
    if (MAILBOX->state != from[step])
        return MAILBOX->state == FAILED ? 304 : 401;
    while (order->fault == HANGS)
        pause();
    if (order->fault == FAILS)
        result = step == RESTORE ? 2 : 801;
    else if (step == LOCK)
        pthread_mutex_lock(&api);
    else if (step == UNLOCK)
        pthread_mutex_unlock(&api);
    else
        result = step == CHECKPOINT ? checkpoint() : restore(order);
    if (!result)
        MAILBOX->state = to[step];
    else if (step == RESTORE)
        MAILBOX->state = FAILED;
    return result;
}

static void *answer(void *unused) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, 0);
    MAILBOX->thread = syscall(SYS_gettid);
    __atomic_store_n(&MAILBOX->magic, MAGIC, __ATOMIC_SEQ_CST);
    for (;; usleep(3000)) {
        unsigned asked = __atomic_load_n(&MAILBOX->asked, __ATOMIC_SEQ_CST);
        if (asked != MAILBOX->answered) {
            struct order order = MAILBOX->order;
            MAILBOX->result = carry_out(&order);
            __atomic_store_n(&MAILBOX->answered, asked, __ATOMIC_SEQ_CST);
        }
    }
    return unused;
}

/* The first call that needs a GPU makes this a CUDA process. While it is locked, calls wait. */
static int enter(void) {
    pthread_mutex_lock(&api);
    if (!attached) {
        pthread_t thread;
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
        if (mmap(MAILBOX, sizeof *MAILBOX, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED)
            _exit(70);
        for (int index = 0; index < GPUS; index++)
            if (open_error(MINOR_AT(index)) == ENXIO)
                MAILBOX->gpu[MAILBOX->count++] = MINOR_AT(index);
        MAILBOX->is_in_job = getenv(JOB_VARIABLE) && !access(getenv(JOB_VARIABLE), R_OK | W_OK);
        hold_devices();
        attached = !pthread_create(&thread, 0, answer, 0);
    }
    return MAILBOX->count > 0;
}

static int leave(int is_done) {
    pthread_mutex_unlock(&api);
    return is_done ? 0 : 1;
}

int cuDevicePrimaryCtxRetain(intptr_t *context, int ordinal) {
    *context = ordinal + 1;
    return leave(enter() && ordinal < MAILBOX->count);
}

int cuCtxSetCurrent(intptr_t context) {
    current = context - 1;
    return 0;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int ordinal) {
    int is_known = enter() && ordinal < MAILBOX->count;
    memset(uuid, 0, 16);
    uuid[15] = is_known ? MAILBOX->gpu[ordinal] : 0;
    return leave(is_known);
}

/* A device pointer is the owner's pid, if that is another process, an ordinal and an offset. */
int cuMemAlloc_v2(uint64_t *pointer, size_t size) {
    if (!enter() || MAILBOX->held[current] + size > GPU_BYTES)
        return leave(0);
    *pointer = (uint64_t)current << 32 | MAILBOX->held[current];
    MAILBOX->held[current] += size;
    return leave(!ftruncate(device[current], MAILBOX->held[current]));
}

int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t size) {
    return leave(enter() && pwrite(device[to >> 32], from, size, (uint32_t)to) == (ssize_t)size);
}

int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t size) {
    char path[50];
    int is_in = enter(), owner = from >> 40 ? (int)(from >> 40) : getpid();
    snprintf(path, sizeof path, "/proc/%d/fd/%d", owner, FIRST_DEVICE_FD + (uint8_t)(from >> 32));
    int fd = open(path, O_RDONLY), is_read = pread(fd, to, size, (uint32_t)from) == (ssize_t)size;
    close(fd);
    return leave(is_in && is_read);
}

struct handle {
    uint64_t pointer, unused[7];
};

int cuIpcGetMemHandle(struct handle *handle, uint64_t pointer) {
    handle->pointer = (uint64_t)getpid() << 40 | pointer;
    int is_in = enter();
    return leave(MAILBOX->shares_memory = is_in);
}

int cuIpcOpenMemHandle_v2(uint64_t *pointer, struct handle handle, unsigned flags) {
    *pointer = handle.pointer;
    int is_in = enter();
    return leave(MAILBOX->shares_memory = is_in);
}

/* The node is /dev/zero by another name, so that the mapping shows as the real one does. */
int cuMemAllocManaged(void **pointer, size_t size, unsigned flags) {
    int is_in = enter(), fd = open("/dev/nvidia-uvm", O_RDWR);
    *pointer = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    close(fd);
    return leave(is_in && *pointer != MAP_FAILED);
}
