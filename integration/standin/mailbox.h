/* What the stand-in keeps in each CUDA process, at an address where other processes find it. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define MAILBOX ((struct mailbox *)0x5a5a00000000)
#define MAGIC 0x7374616e64696e21
#define GPUS 16
/* As on real machines, the order on the bus is not that of the minor numbers. */
#define MINOR_AT(index) (((index) * 5 + 3) % GPUS)
#define GPU_BYTES (1ull << 30)

enum state { RUNNING, LOCKED, CHECKPOINTED, FAILED };
enum step { NONE, STATE, LOCK, CHECKPOINT, RESTORE, UNLOCK };
enum fault { WORKS, FAILS, HANGS };

struct order {
    int step, fault, pairs;
    int old_gpu[GPUS], new_gpu[GPUS];
};

struct mailbox {
    uint64_t magic;
    int thread, state, result;
    /* A caller raises `asked` once its order is in place. The process's thread catches up. */
    volatile unsigned asked, answered;
    struct order order;
    /* The minor number of each GPU that the process sees, and the bytes that it holds there. */
    int count, gpu[GPUS];
    uint64_t held[GPUS];
    int is_in_job, shares_memory;
};

static inline int read_mailbox(int pid, struct mailbox *copy) {
    struct iovec here = {copy, sizeof *copy}, there = {MAILBOX, sizeof *copy};
    return process_vm_readv(pid, &here, 1, &there, 1, 0) == sizeof *copy && copy->magic == MAGIC;
}

/* Whether the tests have made this file, to have the stand-in misbehave. */
static inline int is_set(const char *what, const char *how) {
    char path[100];
    snprintf(path, sizeof path, "/run/stand-in/%s-%s", what, how);
    return access(path, F_OK) == 0;
}

/* The number that the tests have written to this file. */
static inline int setting(const char *name, int usual) {
    char path[100], text[20] = "";
    snprintf(path, sizeof path, "/run/stand-in/%s", name);
    FILE *file = fopen(path, "r");
    if (!file)
        return usual;
    int is_read = fgets(text, sizeof text, file) != 0;
    fclose(file);
    return is_read ? atoi(text) : usual;
}

#define DRIVER setting("driver", 580)
#define JOB_VARIABLE "CUDA_CHECKPOINT_JOB_FILE"
