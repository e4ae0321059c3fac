/* The shim's hashes. They are never 0, and fit a signed field. */
#pragma once
#include <stdint.h>

#define GOLDEN_RATIO 0x9E3779B97F4A7C15ULL

static uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * GOLDEN_RATIO;
  return (hash ^ hash >> 29) >> 1 | 1;
}

static uint64_t mix_text(uint64_t hash, const char *text) {
  while (*text) hash = (hash ^ (uint8_t)*text++) * 0x100000001B3ULL;
  return mix(hash, 0);
}
