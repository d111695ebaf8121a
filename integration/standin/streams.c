/* Copies on a stream. None happens before the stream is waited for, so a reused buffer shows. */
#include "process.h"
#include <sys/mman.h>

struct copy {
    struct copy *next;
    char *host;
    uint64_t device;
    size_t size;
    int is_to_device;
};

static pthread_mutex_t queues = PTHREAD_MUTEX_INITIALIZER;

static int enqueue(struct stream *stream, struct copy copy) {
    if (!stream || stream->context != current + 1)
        return 201;
    if (copy.device < stream->pointer || copy.device + copy.size > stream->pointer + stream->size)
        return 1;
    pthread_mutex_lock(&queues);
    struct copy **last = &stream->first;
    while (*last)
        last = &(*last)->next;
    *(*last = malloc(sizeof copy)) = copy;
    pthread_mutex_unlock(&queues);
    return 0;
}

int cuMemcpyHtoDAsync_v2(uint64_t to, void *from, size_t size, struct stream *stream) {
    return enqueue(stream, (struct copy){0, from, to, size, 1});
}

int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t size, struct stream *stream) {
    return enqueue(stream, (struct copy){0, to, from, size, 0});
}

int cuMemsetD8Async(uint64_t to, unsigned char value, size_t size, struct stream *stream) {
    return value ? 801 : enqueue(stream, (struct copy){0, 0, to, size, 1});
}

static int carry_out(int fd, const struct copy *copy) {
    off_t at = (uint32_t)copy->device;
    if (!copy->host)
        return !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at, copy->size);
    if (copy->is_to_device)
        return pwrite(fd, copy->host, copy->size, at) == (ssize_t)copy->size;
    return pread(fd, copy->host, copy->size, at) == (ssize_t)copy->size;
}

int cuStreamSynchronize(struct stream *stream) {
    char path[50];
    int owner = stream->pointer >> 40 ? (int)(stream->pointer >> 40) : getpid();
    snprintf(path, sizeof path, "/proc/%d/fd/%d", owner, FIRST_DEVICE_FD + (uint8_t)(stream->pointer >> 32));
    int fd = open(path, O_RDWR | O_CLOEXEC), is_done = fd >= 0;
    pthread_mutex_lock(&stream->running);
    usleep(1000 * stream->delay);
    stream->delay = 0;
    pthread_mutex_lock(&queues);
    struct copy *copy = stream->first;
    stream->first = 0;
    pthread_mutex_unlock(&queues);
    for (struct copy *next; copy; copy = next) {
        is_done &= carry_out(fd, copy);
        next = copy->next;
        free(copy);
    }
    pthread_mutex_unlock(&stream->running);
    close(fd);
    return is_done ? 0 : 999;
}

int cuStreamCreate(struct stream **stream, unsigned flags) {
    *stream = calloc(1, sizeof **stream);
    **stream = (struct stream){.context = current + 1, .pointer = (uint64_t)current << 32, .size = GPU_BYTES};
    return 0;
}

int cuStreamGetCtx(struct stream *stream, intptr_t *context) {
    *context = stream->context;
    return 0;
}

int cuMemFreeHost(void *pointer) { return 0; }
