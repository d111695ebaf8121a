/* The calls that act on another process, by asking that process's restore thread. */
#include "process.h"
#include <dlfcn.h>
#include <sys/file.h>

struct thread {
    int id, orders, answers;
};

static int read_name(const char *path, char name[20]) {
    int fd = open(path, O_RDONLY | O_CLOEXEC), count = read(fd, name, 19);
    close(fd);
    name[count < 0 ? 0 : count] = 0;
    return count > 0;
}

static int find_thread(int pid, struct thread *found) {
    char path[300], name[20];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    int result = threads ? 3 : 304;
    for (struct dirent *entry; result == 3 && (entry = readdir(threads));) {
        snprintf(path, sizeof path, "/proc/%d/task/%s/comm", pid, entry->d_name);
        found->id = atoi(entry->d_name);
        if (read_name(path, name) && sscanf(name, THREAD_NAME, &found->orders, &found->answers) == 2)
            result = 0;
    }
    if (threads)
        closedir(threads);
    return result;
}

/* With the file faults-are-picky, only a process named "unlucky" meets a fault. */
static int is_spared(int pid) {
    char path[40], name[20];
    snprintf(path, sizeof path, "/proc/%d/comm", pid);
    return is_set("faults", "are-picky") && !(read_name(path, name) && !strcmp(name, "unlucky\n"));
}

static int lacks_room(int pid, const struct order *order) {
    struct mailbox seen;
    for (int i = 0; read_mailbox(pid, &seen) && seen.state == CHECKPOINTED && i < seen.count; i++) {
        int next = seen.gpu[i];
        for (unsigned pair = 0; pair < order->pairs; pair++)
            next = order->old_gpu[pair] == seen.gpu[i] ? order->new_gpu[pair] : next;
        if (seen.held[i] && seen.held[i] + used_on(next) > GPU_BYTES)
            return 1;
    }
    return 0;
}

static int open_pipe(int pid, int number, int flags) {
    char path[50];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, number);
    return open(path, flags | O_CLOEXEC);
}

/* With no time limit, so a frozen or stuck process hangs the caller. */
static int exchange(int pid, const struct thread *thread, const struct order *order, int *state) {
    struct answer answer = {.result = 304};
    int out = open_pipe(pid, thread->orders, O_WRONLY), in = open_pipe(pid, thread->answers, O_RDONLY);
    int is_open = write(out, order, sizeof *order) == sizeof *order;
    /* Before 590 the answer to an abandoned call is taken by the next caller. */
    while (is_open && (is_open = read(in, &answer, sizeof answer) == sizeof answer))
        if (RELEASE < 590 || answer.tag == order->tag)
            break;
    close(out);
    close(in);
    if (state)
        *state = answer.state;
    return is_open ? answer.result : 304;
}

static int converse(int pid, struct order order, const char *name, int *state) {
    static unsigned calls;
    struct thread thread;
    int result = find_thread(pid, &thread);
    if (result)
        return result;
    if (order.step == RESTORE && init_result && is_set("persistence", "is-off"))
        return 3;
    if (order.pairs && RELEASE < 580)
        return 1;
    if (!is_spared(pid)) {
        while (is_set(name, "never-returns"))
            pause();
        order.fault = is_set(name, "fails") ? FAILS : is_set(name, "hangs") ? HANGS : WORKS;
    }
    if (order.step == RESTORE && lacks_room(pid, &order))
        order.fault = FAILS;
    if (order.step == CHECKPOINT || order.step == RESTORE)
        usleep(1000 * setting("copy-milliseconds", 0));
    order.release = RELEASE;
    order.landing = setting("landing", PRIVATE);
    order.tag = getpid() << 12 ^ __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED);
    result = exchange(pid, &thread, &order, state);
    while (is_set(name, "is-slow"))
        usleep(10000);
    return result;
}

/* A job file ends with the number of its processes that are checkpointed. One call may use it. */
static int in_job(int fd, int pid, struct order order, const char *name, int *state) {
    char text[4];
    if (flock(fd, LOCK_EX | LOCK_NB))
        return 401;
    if (pread(fd, text, 4, 0) != 4 || memcmp(text, "job", 3) || (order.step == RESTORE && !text[3]))
        return 1;
    order.has_job = 1;
    int result = converse(pid, order, name, state);
    text[3] += result ? 0 : (order.step == CHECKPOINT) - (order.step == RESTORE);
    return pwrite(fd, text, 4, 0) == 4 ? result : 304;
}

static int ask(int pid, struct order order, const char *name, int *state) {
    const char *job = RELEASE >= 590 && order.step != STATE ? getenv(JOB_VARIABLE) : 0;
    if (!job)
        return converse(pid, order, name, state);
    int fd = open(job, O_RDWR | O_CLOEXEC), result = fd < 0 ? 304 : in_job(fd, pid, order, name, state);
    close(fd);
    return result;
}

int cuDriverGetVersion(int *version) {
    *version = 13000;
    return 0;
}

int cuCheckpointProcessGetRestoreThreadId(int pid, int *id) {
    struct thread thread;
    int result = find_thread(pid, &thread);
    if (!result)
        *id = thread.id;
    return result;
}

int cuCheckpointProcessGetState(int pid, int *state) {
    return ask(pid, (struct order){.step = STATE}, "state", state);
}

int cuCheckpointProcessLock(int pid, const unsigned *milliseconds) {
    struct order order = {.step = LOCK, .lock_milliseconds = milliseconds ? *milliseconds : 0};
    return ask(pid, order, "lock", 0);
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
    for (unsigned i = 0; i < order.pairs; i++) {
        order.old_gpu[i] = arguments->pairs[i].old_uuid[15];
        order.new_gpu[i] = arguments->pairs[i].new_uuid[15];
    }
    return ask(pid, order, "restore", 0);
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    Dl_info self;
    dladdr(&init_result, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
    if (found)
        *found = !*function;
    return *function ? 0 : 500;
}
