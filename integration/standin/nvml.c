/* libnvidia-ml: sixteen equal GPUs. A device's handle is its minor number plus one. */
#include "mailbox.h"
#include <time.h>

struct memory {
    uint64_t total, free, used;
};

static int users, control = -1;

/* It holds the driver open until it is shut down. */
int nvmlInitWithFlags(unsigned flags) {
    if (is_set("module", "is-unloaded"))
        return 9;
    if (is_set("module", "is-another"))
        return 18;
    if (!users++)
        control = hold("/dev/nvidiactl");
    return 0;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    if (users && !--users)
        close(control);
    return 0;
}

const char *nvmlErrorString(int code) { return "stand-in error"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "%s", VERSION);
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = GPUS;
    return users ? 0 : 1;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) {
    *handle = MINOR_AT(index) + 1;
    return index < GPUS ? 0 : 2;
}

int nvmlDeviceGetUUID(intptr_t handle, char *text, unsigned size) {
    snprintf(text, size, "GPU-00000000-0000-0000-0000-%012x", (int)handle - 1);
    return 0;
}

int nvmlDeviceGetName(intptr_t handle, char *text, unsigned size) {
    snprintf(text, size, "Stand-in GPU");
    return 0;
}

int nvmlDeviceGetMinorNumber(intptr_t handle, unsigned *minor) {
    *minor = handle - 1;
    return 0;
}

int nvmlDeviceGetMemoryInfo(intptr_t handle, struct memory *memory) {
    memory->total = GPU_BYTES;
    memory->used = used_on(handle - 1);
    memory->free = setting("full-gpu", -1) == handle - 1 ? 0 : GPU_BYTES - memory->used;
    return 0;
}

int nvmlDeviceGetPersistenceMode(intptr_t handle, unsigned *mode) {
    *mode = !is_set("persistence", "is-off");
    return 0;
}

int nvmlDeviceGetMigMode(intptr_t handle, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return is_set("mig", "is-on") ? 0 : 3;
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(intptr_t handle, unsigned *count, struct process *out) {
    unsigned room = *count;
    if ((*count = is_set("mps", "is-on")) > room)
        return 7;
    if (*count)
        *out = (struct process){1, 0, -1, -1};
    return 0;
}

struct sample {
    unsigned pid;
    uint64_t time;
    unsigned kernels, memory, encoder, decoder;
};

int nvmlDeviceGetProcessUtilization(intptr_t handle, struct sample *out, unsigned *count, uint64_t since) {
    struct process found[64];
    struct mailbox seen;
    struct timespec now;
    unsigned room = out ? *count : 0;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *count = 0;
    for (unsigned i = list_processes(handle - 1, found, 64); i--;)
        if (read_mailbox(found[i].pid, &seen) && seen.busy_until > now.tv_sec * 1000 + now.tv_nsec / 1000000)
            if ((*count)++ < room)
                out[*count - 1] = (struct sample){found[i].pid, since + 1, 100};
    return !*count ? 6 : *count > room ? 7 : 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t handle, unsigned *count, struct process *out) {
    struct process found[64];
    unsigned room = *count;
    if ((*count = list_processes(handle - 1, found, 64)) > room)
        return 7;
    memcpy(out, found, *count * sizeof *found);
    return 0;
}
