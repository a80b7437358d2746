// Runs recorded calls. Each product flushes the caches, so Python between them would always start cold.
#include "native.h"

typedef struct { void (*kernel)(const void *); long words; int64_t arguments[]; } call;

void replay(const char *calls, long bytes) {
  for (const char *const end = calls + bytes; calls < end;) {
    const call *next = (const call *)calls;
    next->kernel(next->arguments);
    calls = (const char *)(next->arguments + next->words);
  }
}
