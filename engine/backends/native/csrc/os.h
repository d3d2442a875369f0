/* What the pool needs of an operating system: locks, signals and threads, for Windows and for POSIX. */
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef SRWLOCK Lock;
typedef CONDITION_VARIABLE Signal;
#define NEW_LOCK SRWLOCK_INIT
#define NEW_SIGNAL CONDITION_VARIABLE_INIT
#define THREAD_MAIN(name, argument) static DWORD WINAPI name(void *argument)

static inline void lock(Lock *mutex) { AcquireSRWLockExclusive(mutex); }
static inline void unlock(Lock *mutex) { ReleaseSRWLockExclusive(mutex); }
static inline void wait_for(Signal *signal, Lock *mutex) { SleepConditionVariableSRW(signal, mutex, INFINITE, 0); }
static inline void wake_all(Signal *signal) { WakeAllConditionVariable(signal); }
static inline void yield_core(void) { SwitchToThread(); }
static inline void after_fork(void (*reset)(void)) { (void)reset; }

static inline int start_thread(LPTHREAD_START_ROUTINE run, void *argument) {
    const HANDLE thread = CreateThread(NULL, 0, run, argument, 0, NULL);
    return thread && CloseHandle(thread);
}
#else
#include <pthread.h>
#include <sched.h>

typedef pthread_mutex_t Lock;
typedef pthread_cond_t Signal;
#define NEW_LOCK PTHREAD_MUTEX_INITIALIZER
#define NEW_SIGNAL PTHREAD_COND_INITIALIZER
#define THREAD_MAIN(name, argument) static void *name(void *argument)

static inline void lock(Lock *mutex) { pthread_mutex_lock(mutex); }
static inline void unlock(Lock *mutex) { pthread_mutex_unlock(mutex); }
static inline void wait_for(Signal *signal, Lock *mutex) { pthread_cond_wait(signal, mutex); }
static inline void wake_all(Signal *signal) { pthread_cond_broadcast(signal); }
static inline void yield_core(void) { sched_yield(); }
static inline void after_fork(void (*reset)(void)) { pthread_atfork(NULL, NULL, reset); }

static inline int start_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    return !pthread_create(&thread, NULL, run, argument) && !pthread_detach(thread);
}
#endif

/* Tell the core that this is a busy wait. */
static inline void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}
