#include "repeats.hpp"

#include <algorithm>
#include <iterator>

#include "bytes.hpp"

namespace weightsmith {

bool has_repeats(const uint8_t* data, size_t size, size_t row_bytes) {
  constexpr size_t kFewestProbes = 64, kMostProbes = 1024, kProbeBytes = 16, kRarest = 100;
  const size_t row = std::max(row_bytes, kProbeBytes),
               rows_apart = (size + row * kMostProbes - 1) / (row * kMostProbes);
  const size_t step = std::min(row * rows_apart, size / kFewestProbes),
               count = std::min(size / step, kMostProbes);
  data += (step - kProbeBytes) / kProbeBytes * 8;

  // The probes are read first, so that their waits for memory overlap.
  uint32_t hashes[kMostProbes];
  for (size_t i = 0; i < count; ++i) {
    constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
    const uint64_t first = load<uint64_t>(data + i * step, 0) * kOdd,
                   second = load<uint64_t>(data + i * step, 1);
    hashes[i] = uint32_t(((first ^ first >> 32) + second) * kOdd >> 32) | 1;
  }
  uint32_t seen[4 * kMostProbes] = {};
  size_t repeats = 0;
  for (size_t i = 0; i < count; ++i) {
    size_t slot = hashes[i] / 2 % std::size(seen);
    while (seen[slot] && seen[slot] != hashes[i]) slot = (slot + 1) % std::size(seen);
    repeats += seen[slot] != 0;
    seen[slot] = hashes[i];
  }
  return repeats * kRarest > count;
}

}  // namespace weightsmith
