/* Preloaded into the node's CRIU, and only on a host that withholds CAP_SYS_RESOURCE.
 *
 * Without that capability prlimit() will not report on another user's process, so CRIU could dump
 * root's processes alone. /proc/PID/limits shows anyone the same numbers, in the same order. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>

#define SOFT_COLUMN 26
#define HARD_COLUMN 47

static unsigned long long limit_at(const char *text) {
    unsigned long long value = 0;
    for (; *text >= '0' && *text <= '9'; text++)
        value = value * 10 + *text - '0';
    return *text == 'u' ? ~0ull : value;
}

static int read_limit(int pid, int resource, unsigned long long *limit) {
    char line[128];
    int row = 0;
    snprintf(line, sizeof line, "/proc/%d/limits", pid);
    FILE *table = fopen(line, "re");
    if (!table)
        return -1;
    while (row < resource + 2 && fgets(line, sizeof line, table))
        row++;
    fclose(table);
    if (row < resource + 2 || strlen(line) <= HARD_COLUMN)
        return -1;
    limit[0] = limit_at(line + SOFT_COLUMN);
    limit[1] = limit_at(line + HARD_COLUMN);
    return 0;
}

long syscall(long number, long a, long b, long c, long d, long e, long f) {
    static long (*real)(long, ...);
    if (!real)
        real = dlsym(RTLD_NEXT, "syscall");
    long result = real(number, a, b, c, d, e, f);
    if (result < 0 && errno == EPERM && number == SYS_prlimit64 && !c)
        return read_limit(a, b, (unsigned long long *)d);
    return result;
}
