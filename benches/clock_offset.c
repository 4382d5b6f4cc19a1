/* A preloaded library that adds an offset to CLOCK_REALTIME. The offset is a count of seconds:
 * a native int64 in the file that $CLOCK_OFFSET_FILE names. Child processes are not affected. */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const volatile int64_t *offset_seconds;

__attribute__((constructor)) static void map_offset_file(void) {
    int descriptor = open(getenv("CLOCK_OFFSET_FILE"), O_RDONLY);
    offset_seconds = mmap(NULL, sizeof *offset_seconds, PROT_READ, MAP_SHARED, descriptor, 0);
    if (offset_seconds == MAP_FAILED)
        abort();
    close(descriptor);
    unsetenv("LD_PRELOAD");
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (result == 0 && clock == CLOCK_REALTIME && offset_seconds)
        now->tv_sec += *offset_seconds;
    return result;
}
