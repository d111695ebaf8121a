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
        if (order.step == RESTORE && is_set(name, "corrupts"))
            order.fault = CORRUPTS;
    }
    if (order.step == RESTORE && lacks_room(pid, &order))
        order.fault = FAILS;
    if ((order.step == CHECKPOINT || order.step == RESTORE) && !order.is_custom)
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

/* It begins as the driver's CUcheckpointCustomStorageInfo does. */
struct operation {
    struct operation *handle;
    struct mapping { uint64_t pointer, size; struct stream *stream; } *mappings;
    unsigned count;
    int pid;
};

/* The caller's own context on that GPU, or 0. */
static intptr_t context_on(int minor) {
    for (int i = 0; i < MAILBOX->count; i++)
        if (MAILBOX->gpu[i] == minor && MAILBOX->has_context[i])
            return i + 1;
    return 0;
}

/* With custom storage the caller does the copying. The mappings come in no useful order. */
static int begin(int pid, struct order order, const char *name, struct operation **out) {
    struct mailbox seen;
    if (!out)
        return ask(pid, order, name, 0);
    if (RELEASE < 615 || init_result)
        return RELEASE < 615 ? 1 : 3;
    order.is_custom = 1;
    int result = ask(pid, order, name, 0);
    if (result || !read_mailbox(pid, &seen))
        return result ? result : 304;
    struct operation *made = *out = calloc(1, sizeof *made);
    *made = (struct operation){made, calloc(GPUS, sizeof *made->mappings), 0, pid};
    for (int turn = 0; turn < seen.count; turn++) {
        int i = order.step == RESTORE ? seen.count - 1 - turn : turn;
        if (!seen.held[i])
            continue;
        struct stream *stream = malloc(sizeof *stream);
        uint64_t pointer = (uint64_t)pid << 40 | (uint64_t)i << 32;
        *stream = (struct stream){context_on(seen.gpu[i]), pointer, seen.held[i]};
        if (!stream->context)
            return 201;
        stream->delay = made->count ? 0 : setting("copy-milliseconds", 0);
        made->mappings[made->count++] = (struct mapping){pointer, seen.held[i], stream};
    }
    return 0;
}

int cuCheckpointOperationComplete(struct operation *operation) {
    for (unsigned i = 0; i < operation->count; i++)
        if (cuStreamSynchronize(operation->mappings[i].stream))
            return 999;
    return converse(operation->pid, (struct order){.step = COMPLETE}, "complete", 0);
}

int cuCheckpointProcessCheckpoint(int pid, struct operation ***arguments) {
    return begin(pid, (struct order){.step = CHECKPOINT}, "checkpoint", arguments ? *arguments : 0);
}

int cuCheckpointProcessUnlock(int pid, void *arguments) {
    return ask(pid, (struct order){.step = UNLOCK}, "unlock", 0);
}

struct restore_arguments {
    struct { unsigned char old_uuid[16], new_uuid[16]; } *pairs;
    unsigned count, padding;
    struct operation **out;
};

int cuCheckpointProcessRestore(int pid, const struct restore_arguments *arguments) {
    struct order order = {.step = RESTORE, .pairs = arguments ? arguments->count : 0};
    if (order.pairs > GPUS)
        return 1;
    for (unsigned i = 0; i < order.pairs; i++) {
        order.old_gpu[i] = arguments->pairs[i].old_uuid[15];
        order.new_gpu[i] = arguments->pairs[i].new_uuid[15];
    }
    return begin(pid, order, "restore", arguments ? arguments->out : 0);
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    Dl_info self;
    dladdr(&init_result, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
    if (found)
        *found = !*function;
    return *function ? 0 : 500;
}
