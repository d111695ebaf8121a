/* libnvidia-ml: sixteen equal GPUs. A device's handle is its minor number plus one. */
#include "mailbox.h"
#include <dirent.h>

struct process {
    unsigned pid;
    uint64_t used;
    unsigned gpu_instance, compute_instance;
};

struct memory {
    uint64_t total, free, used;
};

static unsigned list(intptr_t handle, struct process *found, unsigned room) {
    unsigned count = 0;
    DIR *proc = opendir("/proc");
    for (struct dirent *entry; count < room && (entry = readdir(proc));) {
        struct mailbox seen;
        int pid = atoi(entry->d_name);
        if (pid && read_mailbox(pid, &seen) && seen.state <= LOCKED)
            for (int i = 0; i < seen.count; i++)
                if (seen.gpu[i] == handle - 1)
                    found[count++] = (struct process){pid, seen.held[i], -1, -1};
    }
    closedir(proc);
    return count;
}

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int code) { return "stand-in error"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "%d.0.stand-in", DRIVER);
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = GPUS;
    return 0;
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
    struct process found[64];
    memory->total = GPU_BYTES;
    memory->used = 0;
    for (unsigned i = list(handle, found, 64); i--;)
        memory->used += found[i].used;
    memory->free = setting("full-gpu", -1) == handle - 1 ? 0 : GPU_BYTES - memory->used;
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

int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t handle, unsigned *count, struct process *out) {
    struct process found[64];
    unsigned room = *count;
    if ((*count = list(handle, found, 64)) > room)
        return 7;
    memcpy(out, found, *count * sizeof *found);
    return 0;
}
