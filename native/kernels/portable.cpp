// One lane at a time, for any processor, and for the last partial round on all of them.
#include "apart.hpp"
#include "codebooks.hpp"
#include "crc32c.hpp"
#include "grids.hpp"
#include "rounds.hpp"
#include "searches.hpp"
#include "sums.hpp"

namespace weightsmith {
namespace {

// Whether a word moves is as good as random, so it is always read or written, and no branch is taken.
struct Portable {
  using V = uint32_t;
  static constexpr size_t kWidth = 1;

  template <class Word>
  static V widen(Word, const uint8_t* data) {
    return load<Word>(data);
  }
  template <class Word>
  static void narrow(Word, uint8_t* data, V value) {
    store(data, 0, Word(value));
  }

  static V sides(const int16_t* sides) { return V(*sides); }
  static V gather(const uint32_t* table, V index) { return table[index]; }
  static V divide(V x, V divisor) { return x / divisor; }
  static bool any(V value) { return value != 0; }

  static void spill(V& x, V fullness, V limit, uint8_t*& top) {
    const uint32_t full = fullness >= limit;
    store(top, 0, uint16_t(x));
    top += 2 * full;
    x >>= 16 * full;
  }

  static void refill(V& x, const uint8_t*& top) {
    const uint32_t low = x < kStateFloor;
    top -= 2 * low;
    x = x << 16 * low | (load<uint16_t>(top) & (0 - low));
  }
};

size_t find_escapes(const uint8_t* symbols, size_t count, uint16_t* places) {
  size_t found = 0;
  for (size_t start = 0; const void* escape = std::memchr(symbols + start, kEscape, count - start);) {
    start = 1 + (places[found++] = uint16_t(static_cast<const uint8_t*>(escape) - symbols));
  }
  return found;
}

uint8_t* encode_symbols(const ByteTable& table, const uint8_t* symbols, size_t count, ByteLanes lanes,
                        uint8_t* top) {
  uint8_t *const lows = lanes.states, *const highs = lows + lanes.count;
  for (const uint8_t* round = symbols + count; round > symbols;) {
    round -= lanes.count;
    for (size_t lane = 0; lane < lanes.count; ++lane) {
      const uint32_t odd = round[lane] % 2, half = round[lane] / 2, frequency = table.frequencies[odd][half];
      const uint32_t low = lows[lane], high = highs[lane], full = high >= frequency;
      const uint32_t x = (high << 8 | low) >> 8 * full;
      *top = uint8_t(low);
      top += full;
      lows[lane] = uint8_t(x % frequency + table.starts[odd][half]);
      highs[lane] = uint8_t(x / frequency);
    }
  }
  return top;
}

const uint8_t* decode_symbols(const ByteTable& table, uint8_t* symbols, size_t count, ByteLanes lanes,
                              const uint8_t* top) {
  uint8_t *const lows = lanes.states, *const highs = lows + lanes.count;
  for (uint8_t* round = symbols; round < symbols + count; round += lanes.count) {
    for (size_t lane = lanes.count; lane-- > 0;) {
      const uint32_t slot = lows[lane];
      const uint32_t x = table.slot_frequencies[slot] * highs[lane] + table.slot_offsets[slot];
      const uint32_t wanting = x < kByteSlots;
      top -= wanting;
      const uint32_t refilled = x << 8 * wanting | (*top & (0 - wanting));
      round[lane] = table.slot_symbols[slot];
      lows[lane] = uint8_t(refilled);
      highs[lane] = uint8_t(refilled >> 8);
    }
  }
  return top;
}

constexpr ApartKernels kPortableApart = {split_run<OneValue<uint16_t>, OneValue<uint32_t>>,
                                         join_run<OneValue<uint16_t>, OneValue<uint32_t>>, find_escapes,
                                         encode_symbols, decode_symbols};

}  // namespace

const Kernels kPortable = {
    "portable", 1, nullptr, encode<Portable>, decode<Portable>, expand_sides, sum_rows, sum_columns,
    snap_to_grid, read_off_grid, search_scales, search_codebook, kPortableApart, crc32c,
};

}  // namespace weightsmith
