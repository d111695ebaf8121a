/* The thread in a CUDA process that carries out checkpoint calls. They reach it through pipes. */
#include "process.h"
#include <signal.h>
#include <sys/mman.h>

#define PAGE 4096

static int orders[2], answers[2], is_lost, will_corrupt;
static char *copy[GPUS];

static void hang(void) {
    for (;;)
        pause();
}

static int lock(unsigned milliseconds) {
    if (init_result)
        return 801;
    int64_t limit = milliseconds ? now() + milliseconds : INT64_MAX;
    pthread_mutex_lock(&api);
    while (now() < MAILBOX->busy_until && now() < limit)
        usleep(1000);
    if (now() >= MAILBOX->busy_until)
        return 0;
    pthread_mutex_unlock(&api);
    return 600;
}

static char *room_for(size_t size, int landing) {
    int fd = landing == MEMFD ? memfd_create("checkpoint", MFD_CLOEXEC) : -1;
    int flags = landing == SHARED || landing == MEMFD ? MAP_SHARED : MAP_PRIVATE;
    if (fd >= 0 && ftruncate(fd, size))
        return MAP_FAILED;
    char *room = mmap(0, size, PROT_READ | PROT_WRITE, flags | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
    close(fd);
    return room;
}

/* A checkpoint that fails leaves the process locked, and its device memory wiped. */
static int fail_checkpoint(void) {
    for (int i = 0; i < MAILBOX->count; i++)
        if (MAILBOX->held[i])
            fallocate(FIRST_DEVICE_FD + i, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, MAILBOX->held[i]);
    return 801;
}

/* One call moves less than 2 GiB. */
static int move(int is_write, int fd, char *bytes, size_t size) {
    for (ssize_t done, at = 0; (size_t)at < size; at += done) {
        done = is_write ? pwrite(fd, bytes + at, size - at, at) : pread(fd, bytes + at, size - at, at);
        if (done <= 0)
            return -1;
    }
    return 0;
}

static int checkpoint(const struct order *order) {
    if (has_exported)
        hang();
    if (order->fault == FAILS || has_managed)
        return fail_checkpoint();
    if (order->is_custom)
        return 0;
    for (int i = 0; i < MAILBOX->count; i++) {
        size_t size = MAILBOX->held[i];
        if (!size)
            continue;
        copy[i] = room_for(size, order->landing);
        if (copy[i] == MAP_FAILED || move(0, FIRST_DEVICE_FD + i, copy[i], size))
            return fail_checkpoint();
        if (order->landing == READ_ONLY)
            mprotect(copy[i], size, PROT_READ);
    }
    release_devices();
    return 0;
}

/* The map must name every GPU that the process could open, whether it uses that one or not. */
static int choose_gpus(const struct order *order, int *next) {
    for (int i = 0; i < MAILBOX->count; i++) {
        next[i] = order->pairs ? -1 : MAILBOX->gpu[i];
        for (unsigned pair = 0; pair < order->pairs; pair++)
            if (order->old_gpu[pair] == MAILBOX->gpu[i])
                next[i] = order->new_gpu[pair];
        if (next[i] < 0)
            return 1;
        if (gpu_open_error(MAILBOX->gpu[i]) == ENOENT || gpu_open_error(next[i]) != ENXIO)
            return 801;
    }
    return open_error("/dev/nvidia-uvm") == EPERM ? 304 : 0;
}

/* Changes one byte in the middle of the first GPU's memory, and reports no error. */
static void corrupt(void) {
    for (int i = 0; will_corrupt && i < MAILBOX->count; i++) {
        unsigned char byte;
        off_t middle = MAILBOX->held[i] / 2;
        if (middle && pread(FIRST_DEVICE_FD + i, &byte, 1, middle) == 1) {
            byte ^= 0x40;
            will_corrupt = pwrite(FIRST_DEVICE_FD + i, &byte, 1, middle) != 1;
        }
    }
}

static int restore(const struct order *order) {
    int next[GPUS], result = choose_gpus(order, next);
    if (result)
        return result;
    if (order->fault == FAILS)
        return 2;
    /* IPC without a job file gets through the checkpoint, and fails only here. */
    if (uses_ipc && (!is_in_job || RELEASE < 610))
        return 1;
    memcpy(MAILBOX->gpu, next, MAILBOX->count * sizeof *next);
    hold_devices();
    for (int i = 0; i < MAILBOX->count; i++) {
        size_t size = MAILBOX->held[i];
        if (!size)
            continue;
        /* New GPU memory holds anything. So does a plain restore of what went to custom storage. */
        if (order->is_custom || !copy[i]) {
            if (ftruncate(FIRST_DEVICE_FD + i, size))
                return 2;
            for (size_t at = 0; at + 4 <= size; at += 1 << 20)
                if (pwrite(FIRST_DEVICE_FD + i, "junk", 4, at) != 4)
                    return 2;
            continue;
        }
        /* The real driver pins the pages, which faults in each missing one as if to write it. */
        mprotect(copy[i], size, PROT_READ | PROT_WRITE);
        for (volatile char *page = copy[i]; page < copy[i] + size; page += PAGE)
            __atomic_fetch_or(page, 0, __ATOMIC_RELAXED);
        if (move(1, FIRST_DEVICE_FD + i, copy[i], size))
            return 2;
        munmap(copy[i], size);
        copy[i] = 0;
    }
    return 0;
}

static int carry_out(const struct order *order) {
    static const int from[] = {[LOCK] = RUNNING, LOCKED, CHECKPOINTED, LOCKED};
    static const int to[] = {[LOCK] = LOCKED, CHECKPOINTED, LOCKED, RUNNING};
    int step = order->step, result;
    if (step == STATE)
        return 0;
    if (step == COMPLETE && MAILBOX->state >= CHECKPOINTING) {
        if (MAILBOX->state == CHECKPOINTING)
            release_devices();
        MAILBOX->state = MAILBOX->state == CHECKPOINTING ? CHECKPOINTED : LOCKED;
        return 0;
    }
    if (step == COMPLETE || MAILBOX->state != from[step])
        return 401;
    if (is_in_job && !order->has_job)
        return 1;
    if (order->fault == HANGS)
        hang();
    /* At the unlock, because with custom storage the bytes are not back before then. */
    if (step == UNLOCK)
        corrupt();
    will_corrupt = order->fault == CORRUPTS;
    if (step == CHECKPOINT)
        result = checkpoint(order);
    else if (step == RESTORE)
        /* After one failure the process stays checkpointed for good. */
        is_lost = result = is_lost ? 304 : restore(order);
    else if (order->fault == FAILS)
        result = 801;
    else
        result = step == LOCK ? lock(order->lock_milliseconds) : pthread_mutex_unlock(&api);
    if (!result)
        MAILBOX->state = !order->is_custom ? to[step] : step == RESTORE ? RESTORING : CHECKPOINTING;
    return result;
}

static void *serve(void *unused) {
    for (struct order order; read(orders[0], &order, sizeof order) == sizeof order;) {
        /* The protocol changed with 590. A newer caller gets no answer, and an older one garbage. */
        if (order.release >= 590 && RELEASE < 590)
            continue;
        int result = order.release < 590 && RELEASE >= 590 ? 11 + 4 * order.step : carry_out(&order);
        struct answer answer = {order.tag, result, order.step == STATE ? MAILBOX->state : 0};
        if (write(answers[1], &answer, sizeof answer) != sizeof answer)
            break;
    }
    return unused;
}

void start_restore_thread(void) {
    pthread_t thread;
    sigset_t all, before;
    char name[32];
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    if (pipe2(orders, O_CLOEXEC) || pipe2(answers, O_CLOEXEC) || pthread_create(&thread, 0, serve, 0))
        _exit(70);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    snprintf(name, sizeof name, THREAD_NAME, orders[1], answers[0]);
    pthread_setname_np(thread, name);
}
