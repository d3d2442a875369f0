/* The pool of threads. The caller's thread runs a pass, and workers help with each of its steps, which are called jobs.
 *
 * There are no barriers. A job's items are cut into chunks, and each thread is dealt a run of neighbouring chunks, so
 * that it streams through memory. A thread that is done steals from the end of another's run. A worker that the system
 * has not scheduled therefore holds up nobody, which keeps two processes on the same cores from stalling each other.
 */
#include "pool.h"

#include <stdatomic.h>

#include "os.h"

/* A waiting thread offers its core to others after every SPINS_PER_YIELD looks, and a worker sleeps after
 * YIELDS_BEFORE_SLEEP offers. That is a millisecond or more, which outlasts Python's work between two passes. */
enum { SPINS_PER_YIELD = 64, YIELDS_BEFORE_SLEEP = 1000 };

enum { NO_CHUNK = -1 };

/* The chunks that are left of one thread's run, in one word that can be changed atomically. It also has the job's
 * number of threads, so that a worker that is late for an earlier job can't join one that has no scratch for it. */
typedef union {
    uint64_t word;
    struct {
        uint64_t next : 27;
        uint64_t end : 27;
        uint64_t threads : 10;
    };
} Run;

/* What different threads write is kept two cache lines apart, since CPUs fetch lines in pairs. */
#define OWN_LINES _Alignas(2 * CACHE_LINE)

typedef struct {
    OWN_LINES _Atomic uint64_t word;
} AtomicRun;

static struct {
    Lock turn;       /* Held by the call that is using the pool. */
    Lock sleep_lock; /* Guards the two signals. */
    Signal job_posted;
    Signal threads_raised;
    int workers; /* How many have been started. They are the threads from 1 up. */

    OWN_LINES atomic_uint job_number;
    atomic_int threads; /* How many the current call may use. */
    atomic_int any_asleep;
    Task *task;
    const void *job;
    int64_t count;
    int64_t grain;

    OWN_LINES _Atomic int64_t unfinished_chunks;
    AtomicRun runs[MAX_THREADS];
} pool;

/* A forked child needs this too: it has none of the workers, and its locks may be held by threads that are gone. */
static void reset_pool(void) {
    memset(&pool, 0, sizeof pool);
    pool.turn = (Lock)NEW_LOCK;
    pool.sleep_lock = (Lock)NEW_LOCK;
    pool.job_posted = (Signal)NEW_SIGNAL;
    pool.threads_raised = (Signal)NEW_SIGNAL;
}

__attribute__((constructor)) static void set_up_pool(void) {
    reset_pool();
    after_fork(reset_pool);
}

/* Take the first chunk of a thread's own run, or the last of another's. The job can't end while a chunk is held. */
static int64_t claim_chunk(int thread, int owner) {
    Run run = {atomic_load_explicit(&pool.runs[owner].word, memory_order_relaxed)};
    while (run.next < run.end && thread < run.threads) {
        Run rest = run;
        const int64_t chunk = thread == owner ? rest.next++ : --rest.end;
        /* If another thread came first, this reloads `run`. */
        if (atomic_compare_exchange_weak(&pool.runs[owner].word, &run.word, rest.word)) return chunk;
    }
    return NO_CHUNK;
}

/* Do the thread's own chunks of the current job, and then any that the others have left. */
static void work_on_job(int thread) {
    const int threads = atomic_load(&pool.threads);
    int64_t finished = 0;
    for (int i = 0; i < threads; i++) {
        const int owner = (thread + i) % threads;
        for (;;) {
            const int64_t chunk = claim_chunk(thread, owner);
            if (chunk == NO_CHUNK) break;
            const int64_t end = min64(pool.count, (chunk + 1) * pool.grain);
            for (int64_t item = chunk * pool.grain; item < end; item++) pool.task(pool.job, item, thread);
            finished++;
        }
    }
    if (finished) atomic_fetch_sub(&pool.unfinished_chunks, finished);
}

static void wait_briefly(int64_t looks) {
    if (looks % SPINS_PER_YIELD) relax();
    else yield_core();
}

/* Sleep until calls use this thread again, and there is a job after the one that it saw last. */
static void sleep_until_needed(int thread, unsigned last_job) {
    lock(&pool.sleep_lock);
    while (thread >= atomic_load(&pool.threads)) wait_for(&pool.threads_raised, &pool.sleep_lock);
    atomic_store(&pool.any_asleep, 1);
    if (atomic_load(&pool.job_number) == last_job) wait_for(&pool.job_posted, &pool.sleep_lock);
    unlock(&pool.sleep_lock);
}

static void wake_sleepers(Signal *signal) {
    lock(&pool.sleep_lock);
    wake_all(signal);
    unlock(&pool.sleep_lock);
}

THREAD_MAIN(run_worker, argument) {
    const int thread = (int)(intptr_t)argument;
    for (;;) {
        const unsigned last_job = atomic_load(&pool.job_number);
        work_on_job(thread);
        for (int64_t looks = 1; looks < SPINS_PER_YIELD * YIELDS_BEFORE_SLEEP; looks++) {
            if (atomic_load(&pool.job_number) != last_job) break;
            wait_briefly(looks);
        }
        if (atomic_load(&pool.job_number) == last_job || thread >= atomic_load(&pool.threads))
            sleep_until_needed(thread, last_job);
    }
    return 0;
}

void parallel_for(Task *task, const void *job, int64_t count, int64_t grain) {
    const int64_t threads = atomic_load(&pool.threads);
    const int64_t chunks = ceil_div(count, grain);
    if (threads == 1 || chunks <= 1) {
        for (int64_t item = 0; item < count; item++) task(job, item, 0);
        return;
    }

    /* Describe the job before dealing out its chunks, since a worker may claim one at once. */
    pool.task = task;
    pool.job = job;
    pool.count = count;
    pool.grain = grain;
    atomic_store_explicit(&pool.unfinished_chunks, chunks, memory_order_relaxed);
    for (int64_t i = 0; i < threads; i++) {
        Run run = {0};
        run.next = ceil_div(chunks * i, threads);
        run.end = ceil_div(chunks * (i + 1), threads);
        run.threads = threads;
        atomic_store_explicit(&pool.runs[i].word, run.word, memory_order_release);
    }

    /* Call the workers, join in, and wait for the chunks that they still hold. */
    atomic_fetch_add(&pool.job_number, 1);
    if (atomic_load(&pool.any_asleep) && atomic_exchange(&pool.any_asleep, 0)) wake_sleepers(&pool.job_posted);
    work_on_job(0);
    for (int64_t looks = 1; atomic_load(&pool.unfinished_chunks); looks++) wait_briefly(looks);
}

void acquire_pool(const Resources *resources) {
    lock(&pool.turn);
    const int threads = (int)thread_count(resources);
    const int threads_before = atomic_exchange(&pool.threads, threads);
    if (threads_before < threads) wake_sleepers(&pool.threads_raised);
    /* If the system refuses a thread, the others take its chunks. */
    while (pool.workers + 1 < threads && start_thread(run_worker, (void *)(intptr_t)(pool.workers + 1))) pool.workers++;
}

void release_pool(void) { unlock(&pool.turn); }
