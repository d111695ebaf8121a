/* Only --launch-job COMMAND. As the real one, it needs libcuda, and the job file ends with it. */
#include "mailbox.h"
#include <sys/mman.h>

int cuDriverGetVersion(int *version);

int main(int count, char **arguments) {
    char path[50];
    int version, fd = memfd_create("job", 0);
    if (count < 3 || strcmp(arguments[1], "--launch-job") || cuDriverGetVersion(&version))
        return 1;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), fd);
    if (write(fd, "job", 4) != 4 || setenv(JOB_VARIABLE, path, 1))
        return 1;
    return execvp(arguments[2], arguments + 2);
}
