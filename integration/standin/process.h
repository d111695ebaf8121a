/* What the parts of the fake libcuda share within one process. */
#include "mailbox.h"
#include <pthread.h>

struct stream;
int cuStreamSynchronize(struct stream *stream);

#pragma GCC visibility push(hidden)

/* Fixed, so that a process which shares this memory finds it again after a restore. */
#define FIRST_DEVICE_FD 700

/* Every call that needs a GPU holds it, and so does a lock. */
extern pthread_mutex_t api;
/* What cuInit gave, or -1 before it. */
extern int init_result;
extern int is_in_job, uses_ipc, has_exported, has_managed;

/* The place in the mailbox of this thread's context. */
extern __thread int current;

struct stream {
    intptr_t context;
    /* The device memory that it may touch, and the milliseconds that its first copy takes. */
    uint64_t pointer, size;
    int delay;
    struct copy *first;
    pthread_mutex_t running;
};

int64_t now(void);
int open_error(const char *path);
int gpu_open_error(int minor);
void hold_devices(void);
void release_devices(void);
void start_restore_thread(void);

#pragma GCC visibility pop
