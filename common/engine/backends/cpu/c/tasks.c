// Shares a kernel's tasks among threads.
//
// Prefill and decode share the cores, so a thread may be off its core at any time. OpenMP would wait for it at the
// end of every kernel. Here the others take its share, and wait only for a task that it has begun.
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#include "native.h"

// Spinning spans the gaps between a step's kernels. Waking a sleeper costs about as much.
enum { MOST_THREADS = 256, SPIN_NS = 100000, STACK_BYTES = 8 << 20 };

static struct __attribute__((aligned(128))) { atomic_long left; long stop; } shares[MOST_THREADS];
static struct { task_function *run; const void *arguments; } job;
static atomic_long jobs_begun, jobs_ended, unfinished, sleepers, threads = 1;
static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER, sleeping = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static long now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void wait_for_change(atomic_long *counter, long from) {
  for (const long until = now_ns() + SPIN_NS; now_ns() < until;)
    if (*counter != from) return;
  pthread_mutex_lock(&sleeping);
  for (sleepers++; *counter == from;) pthread_cond_wait(&changed, &sleeping);
  sleepers--;
  pthread_mutex_unlock(&sleeping);
}

static void advance(atomic_long *counter) {
  ++*counter;
  if (!sleepers) return;
  pthread_mutex_lock(&sleeping);
  pthread_mutex_unlock(&sleeping);
  pthread_cond_broadcast(&changed);
}

// Its own share first, so that it finds the same rows in its cache from kernel to kernel.
// The job is read only after a task is claimed, and cannot end before that task is counted.
static void work(long self) {
  long done = 0;
  for (long turn = 0, count = threads; turn < count; turn++) {
    const long owner = (self + turn) % count;
    for (long left; (left = shares[owner].left) > 0;)
      if (atomic_compare_exchange_weak(&shares[owner].left, &left, left - 1))
        job.run(job.arguments, shares[owner].stop - left), done++;
  }
  if (done && atomic_fetch_sub(&unfinished, done) == done) advance(&jobs_ended);
}

static void *help(void *self) {
  for (long seen = 0;; seen = jobs_begun, work((long)self)) wait_for_change(&jobs_begun, seen);
  return 0;
}

void use_threads(long count) {
  pthread_t thread;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_mutex_lock(&in_use);
  while (threads < MIN(count, MOST_THREADS) && !pthread_create(&thread, &attributes, help, (void *)threads)) threads++;
  pthread_mutex_unlock(&in_use);
  pthread_attr_destroy(&attributes);
}

long thread_count(void) { return threads; }

void run_tasks(task_function *run, const void *arguments, long count) {
  if (count < 2 || threads == 1 || pthread_mutex_trylock(&in_use)) {
    for (long task = 0; task < count; task++) run(arguments, task);
    return;
  }
  const long ended = jobs_ended;
  job.run = run, job.arguments = arguments, unfinished = count;
  for (long thread = 0; thread < threads; thread++) {
    shares[thread].stop = count * (thread + 1) / threads;
    shares[thread].left = shares[thread].stop - count * thread / threads;
  }
  advance(&jobs_begun);
  work(0);
  wait_for_change(&jobs_ended, ended);
  pthread_mutex_unlock(&in_use);
}
