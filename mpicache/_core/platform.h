// What Cython cannot say: atomics, thread-local variables, and a few calls of the system's.

#include <errno.h>
#include <sched.h>
#include <stdint.h>
#include <sys/uio.h>
#include <time.h>

#define load_acquire(at) __atomic_load_n(at, __ATOMIC_ACQUIRE)
#define store_release(at, value) __atomic_store_n(at, value, __ATOMIC_RELEASE)
#define exchange(at, value) __atomic_exchange_n(at, value, __ATOMIC_SEQ_CST)
#define fetch_add(at, value) __atomic_fetch_add(at, value, __ATOMIC_SEQ_CST)
#define fetch_or(at, value) __atomic_fetch_or(at, value, __ATOMIC_SEQ_CST)
#define fetch_and(at, value) __atomic_fetch_and(at, value, __ATOMIC_SEQ_CST)
#define full_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)

static inline int compare_and_swap(uint64_t *at, uint64_t expected, uint64_t value) {
    return __atomic_compare_exchange_n(at, &expected, value, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

static inline int try_lock(uint64_t *lock) {
    return !__atomic_load_n(lock, __ATOMIC_RELAXED) && !__atomic_exchange_n(lock, 1, __ATOMIC_ACQUIRE);
}

static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static inline void sleep_ns(long nanoseconds) {
    struct timespec span = {0, nanoseconds};
    nanosleep(&span, NULL);
}

// Copies from or to another process. Returns 0, or the error's number.
static int copy_across(int process, int writes, char *here, uint64_t there, size_t nbytes) {
    while (nbytes) {
        struct iovec local = {here, nbytes}, remote = {(void *)there, nbytes};
        ssize_t done = (writes ? process_vm_writev : process_vm_readv)(process, &local, 1, &remote, 1, 0);
        if (done <= 0) return done ? errno : EFAULT;
        here += done, there += done, nbytes -= done;
    }
    return 0;
}

static __thread int calls_in_progress, signal_is_held;
