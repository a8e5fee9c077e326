// Put before a source file (-include), which is then compiled with -fsanitize=thread and linked
// without. The compiler calls a hook at each load and store, and core.cc defines those hooks in
// ThreadSanitizer's place. This adds what it would miss.
#pragma once

#include <cstring>

extern "C" {
void* memset(void* to, int value, size_t size) noexcept asm("traced_memset");
void* memcpy(void* to, const void* from, size_t size) noexcept asm("traced_memmove");
void* memmove(void* to, const void* from, size_t size) noexcept asm("traced_memmove");
void traced_prefetch(const void* address, int writes = 0, int locality = 3);
}

#define __builtin_prefetch traced_prefetch  // NOLINT(bugprone-reserved-identifier)
