/* Sum a program's memory as fast as it can be read, and tell beforehand whether it can be read at all. */
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "mixing.h"

static uintptr_t heap_start = UINTPTR_MAX;

__attribute__((constructor)) static void find_heap(void) {
  FILE *maps = fopen("/proc/self/maps", "re");
  if (!maps) return;
  char line[256];
  while (heap_start == UINTPTR_MAX && fgets(line, sizeof line, maps))
    if (strstr(line, " [heap]\n")) heap_start = strtoull(line, NULL, 16);
  fclose(maps);
}

/* A buffer may be a GPU's, or be freed by now. So we ask the kernel, unless it lies in the heap, as small ones do. */
static int is_readable(const char *start, int64_t length) {
  uintptr_t first = (uintptr_t)start, last = first + length - 1, page = getpagesize();
  if (first >= heap_start && last < (uintptr_t)sbrk(0)) return 1;
  char bytes[2];
  int count = first / page == last / page ? 1 : 2;
  struct iovec ends[] = {{(void *)first, 1}, {(void *)last, 1}}, copy = {bytes, count};
  if (process_vm_readv(getpid(), &copy, 1, ends, count, 0) != count) return 0;
  if (last / page - first / page < 2) return 1;
  return !msync((void *)(first - first % page), first % page + length, MS_ASYNC); /* it does nothing, but fails on a hole */
}

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#define WITH_WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default"), optimize("tree-vectorize", "peel-loops")))
#endif
#endif
#ifndef WITH_WIDEST_VECTORS
#define WITH_WIDEST_VECTORS
#endif

static uint64_t add_words(uint64_t sum, const char *start, int64_t length) {
  uint64_t word;
  for (; length >= 8; start += 8, length -= 8) memcpy(&word, start, 8), sum = mix(sum, word);
  for (; length > 0; length--) sum = mix(sum, (uint8_t)*start++);
  return sum;
}

enum { LANES = 64, BLOCK = 4 * LANES, CACHE_LINE = 64 };
typedef uint32_t Word __attribute__((may_alias, aligned(1)));

/* Pieces of memory, each of so many blocks. */
typedef struct {
  const char *start;
  int64_t blocks, count, stride;
} Pieces;

/* Each lane sums its words with random odd weights. So a change of one word always shows, and those of several hardly
 * ever cancel. The shift brings down the high bits, in which alone round floats differ. */
WITH_WIDEST_VECTORS static uint64_t add_pieces(uint64_t sum, Pieces pieces) {
  uint32_t lanes[LANES] = {0};
  uint64_t random = 1;
  for (int64_t piece = 0; piece < pieces.count; piece++) {
    const Word *words = (const Word *)(pieces.start + piece * pieces.stride);
    for (int64_t block = 0; block < pieces.blocks; block++, words += LANES) {
      uint32_t weight = (random *= GOLDEN_RATIO) >> 32 | 1;
      for (int i = 0; i < LANES; i++) lanes[i] += (words[i] ^ words[i] >> 20) * weight;
    }
  }
  return add_words(sum, (const char *)lanes, sizeof lanes);
}

static uint64_t add_bytes(uint64_t sum, const char *start, int64_t length) {
  int64_t head = -(uintptr_t)start % CACHE_LINE, blocks = (length - head) / BLOCK, tail = head + blocks * BLOCK;
  if (blocks < 1) return add_words(sum, start, length);
  sum = add_words(sum, start, head);
  sum = add_pieces(sum, (Pieces){start + head, blocks, .count = 1});
  return add_words(sum, start + tail, length - tail);
}
