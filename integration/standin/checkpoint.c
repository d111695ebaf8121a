/* The half of libcuda that acts on another process, by asking that process's own thread. */
#include "mailbox.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>

static int initialised;

static int poke(int pid, const volatile void *where, void *what, size_t size) {
    struct iovec here = {what, size}, there = {(void *)where, size};
    return process_vm_writev(pid, &here, 1, &there, 1, 0) == (ssize_t)size;
}

/* With no time limit, so a frozen or stuck process hangs the caller. */
static int wait_until_idle(int pid, struct mailbox *seen) {
    while (read_mailbox(pid, seen)) {
        if (seen->asked == seen->answered)
            return read_mailbox(pid, seen);
        usleep(1000);
    }
    return 0;
}

/* With the file faults-are-picky, only a process named "unlucky" meets a fault. */
static int is_spared(int pid) {
    char path[40], name[20] = "";
    snprintf(path, sizeof path, "/proc/%d/comm", pid);
    int fd = open(path, O_RDONLY), is_unlucky = read(fd, name, 7) == 7 && !strcmp(name, "unlucky");
    close(fd);
    return is_set("faults", "are-picky") && !is_unlucky;
}

static int converse(int pid, struct order order, const char *name, int *state) {
    struct mailbox seen;
    if (order.step == RESTORE && !initialised)
        return 3;
    if (order.pairs && DRIVER < 580)
        return 801;
    if (!is_spared(pid)) {
        while (is_set(name, "never-returns"))
            pause();
        order.fault = is_set(name, "fails") ? FAILS : is_set(name, "hangs") ? HANGS : WORKS;
    }
    if (order.step == CHECKPOINT || order.step == RESTORE)
        usleep(1000 * setting("copy-milliseconds", 0));
    if (!wait_until_idle(pid, &seen))
        return 3;
    unsigned turn = seen.asked + 1;
    if (!poke(pid, &MAILBOX->order, &order, sizeof order) ||
        !poke(pid, &MAILBOX->asked, &turn, sizeof turn) || !wait_until_idle(pid, &seen))
        return 304;
    if (state)
        *state = seen.state;
    while (is_set(name, "is-slow"))
        usleep(10000);
    return seen.result;
}

/* A job file ends with the number of its processes that are checkpointed. One call may use it. */
static int in_job(int fd, int pid, struct order order, const char *name, int *state) {
    char text[4];
    if (flock(fd, LOCK_EX | LOCK_NB))
        return 401;
    if (pread(fd, text, 4, 0) != 4 || memcmp(text, "job", 3) || (order.step == RESTORE && !text[3]))
        return 1;
    int result = converse(pid, order, name, state);
    text[3] += result ? 0 : (order.step == CHECKPOINT) - (order.step == RESTORE);
    return pwrite(fd, text, 4, 0) == 4 ? result : 304;
}

static int ask(int pid, struct order order, const char *name, int *state) {
    struct mailbox seen;
    if (!read_mailbox(pid, &seen))
        return 3;
    if (order.step == CHECKPOINT && seen.shares_memory && (!seen.is_in_job || DRIVER < 610))
        return 801;
    if (!seen.is_in_job)
        return converse(pid, order, name, state);
    int fd = getenv(JOB_VARIABLE) ? open(getenv(JOB_VARIABLE), O_RDWR) : -1;
    int result = fd < 0 ? 1 : in_job(fd, pid, order, name, state);
    close(fd);
    return result;
}

int cuInit(unsigned flags) {
    initialised = 1;
    return flags != 0;
}

int cuDriverGetVersion(int *version) {
    *version = 13000;
    return 0;
}

int cuCheckpointProcessGetRestoreThreadId(int pid, int *thread) {
    struct mailbox seen;
    if (!read_mailbox(pid, &seen))
        return 3;
    *thread = seen.thread;
    return 0;
}

int cuCheckpointProcessGetState(int pid, int *state) {
    return ask(pid, (struct order){.step = STATE}, "state", state);
}

int cuCheckpointProcessLock(int pid, void *arguments) {
    return ask(pid, (struct order){.step = LOCK}, "lock", 0);
}

int cuCheckpointProcessCheckpoint(int pid, void *arguments) {
    return ask(pid, (struct order){.step = CHECKPOINT}, "checkpoint", 0);
}

int cuCheckpointProcessUnlock(int pid, void *arguments) {
    return ask(pid, (struct order){.step = UNLOCK}, "unlock", 0);
}

struct restore_arguments {
    struct { unsigned char old_uuid[16], new_uuid[16]; } *pairs;
    unsigned count;
};

int cuCheckpointProcessRestore(int pid, const struct restore_arguments *arguments) {
    struct order order = {.step = RESTORE, .pairs = arguments ? arguments->count : 0};
    if (order.pairs > GPUS)
        return 1;
    for (int i = 0; i < order.pairs; i++) {
        order.old_gpu[i] = arguments->pairs[i].old_uuid[15];
        order.new_gpu[i] = arguments->pairs[i].new_uuid[15];
    }
    return ask(pid, order, "restore", 0);
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    Dl_info self;
    dladdr(&initialised, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
    if (found)
        *found = !*function;
    return *function ? 0 : 500;
}
