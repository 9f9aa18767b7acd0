// What AVX2 and NEON have in place of instructions that compress and expand.
#pragma once

#include <cstdint>

namespace weightsmith {
namespace {

// For each mask of eight lanes, the byte shuffles that gather their words together and spread them out again.
struct Shuffles {
  alignas(16) uint8_t gather[256][16] = {}, spread[256][16] = {};
  uint8_t gather_bytes[257][8] = {}, counts[256] = {};  // one to spare, for a wide load of the last

  constexpr Shuffles() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int byte = 0, packed = 0; byte < 16; ++byte) {
        const bool chosen = mask >> byte / 2 & 1;
        spread[mask][byte] = chosen ? packed : 0x80;
        if (chosen) gather[mask][packed++] = byte;
      }
      for (uint8_t byte = 0; byte < 8; ++byte) {
        if (mask >> byte & 1) gather_bytes[mask][counts[mask]++] = byte;
      }
    }
  }
};
constexpr Shuffles kShuffles;

}  // namespace
}  // namespace weightsmith
