#include "repeats.hpp"

#include <algorithm>
#include <utility>

#include "bytes.hpp"

namespace weightsmith {
namespace {

constexpr size_t kFewestProbes = 256, kMostProbes = 1024, kProbeBytes = 16;

// Zero for bytes that are all zero, and odd for any others.
uint32_t hash_of(const uint8_t* probe) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  const uint64_t first = load<uint64_t>(probe, 0) * kOdd, second = load<uint64_t>(probe, 1);
  return uint32_t(((first ^ first >> 32) + second) * kOdd >> 32) | ((first | second) != 0);
}

class HashSet {
 public:
  // Returns whether it was there already.
  bool add(uint32_t hash) {
    uint32_t& slot = slots_[slot_of(hash)];
    return std::exchange(slot, hash) == hash;
  }
  bool has(uint32_t hash) const { return (hash != 0) & (slots_[slot_of(hash)] == hash); }

 private:
  static constexpr size_t kSlots = 4 * kMostProbes;
  // A newer hash takes an older one's slot. Few are lost, and no branch waits on memory.
  static size_t slot_of(uint32_t hash) { return hash / 2 % kSlots; }

  uint32_t slots_[kSlots] = {};
};

// As in weights that were once quantised. Values of one byte do so by chance.
bool neighbours_are_equal(const uint8_t* data, size_t width) {
  constexpr size_t kPairs = 512, kRarest = 32;
  const uint64_t mask = ~uint64_t{0} >> (64 - 8 * width);
  size_t equal = 0;
  for (size_t i = 0; i < kPairs; ++i, data += width) {
    const uint64_t value = load<uint64_t>(data) & mask;
    equal += (value != 0) & (value == (load<uint64_t>(data + width) & mask));
  }
  return width > 1 && equal * kRarest > kPairs;
}

}  // namespace

bool has_repeats(const uint8_t* data, size_t size, size_t width, size_t row_bytes) {
  // Probes lie in one column, unless the rows are too few.
  const size_t row = std::max(row_bytes, kProbeBytes);
  const size_t rows_apart = (size + row * kMostProbes - 1) / (row * kMostProbes);
  const size_t step = std::min(row * rows_apart, size / kFewestProbes / width * width);
  const size_t count = std::min(size / step, kMostProbes);
  const size_t column = (std::min(row, step) - kProbeBytes) * 3 / 10;  // clear of a row's halves and thirds
  const uint8_t* const first = data + column / width * width;

  // They are read first, so that their waits for memory overlap.
  uint32_t hashes[kMostProbes];
  for (size_t i = 0; i < count; ++i) hashes[i] = hash_of(first + i * step);
  HashSet probes;
  size_t repeats = 0;
  for (size_t i = 0; i < count; ++i) repeats += probes.add(hashes[i] | 1);
  if (constexpr size_t kRarest = 100; repeats * kRarest > count) return true;

  // A stretch as long as the step: wherever it recurs, and at whatever column, a probe falls in the copy.
  const uint8_t* const middle = first + count / 2 * step;
  probes.add(hash_of(middle));
  bool recurs = false;
  for (size_t away = width; away < step; away += width) {
    for (const uint8_t* at : {middle - away, middle + away}) recurs |= probes.has(hash_of(at));
  }
  return recurs || neighbours_are_equal(data + size / 4 / width * width, width);
}

}  // namespace weightsmith
