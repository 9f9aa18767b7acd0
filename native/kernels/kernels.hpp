// The inner loops, compiled once for each instruction set. All sets give the same results.
#pragma once

#include <cstddef>
#include <cstdint>

#include "grid.hpp"
#include "search.hpp"

namespace weightsmith {

constexpr uint32_t kSlotBits = 12;  // a slot table of 16 KB leaves room in the first-level cache
constexpr uint32_t kSlots = 1 << kSlotBits;
constexpr uint32_t kStateFloor = 1 << 16;  // a state below this takes another 16-bit word
constexpr size_t kMaxLanes = 256;
constexpr size_t kTile =
    4096;  // values that are coded at once, so that all they need stays in the first-level cache
constexpr uint32_t kMaxSymbols = 256;
constexpr uint32_t kFewSymbols = 64;  // so many fit in vector registers, and need no gather
constexpr uint32_t kMaxContexts = 32;

// Every model shares these symbols. An escape is followed by the whole value.
enum : uint32_t { kEscape, kZero, kNegativeZero, kFirstBin };

// A value's side information is its level, a logarithm of its expected size, above its dead low bits.
constexpr uint32_t kDeadBits = 5;

enum class ModelKind { kMagnitude, kSkewed, kFloatDelta, kIntegerDelta };

// How a value becomes a context, a symbol and some raw bits. docs/format.md gives the formulas.
struct Model {
  ModelKind kind;
  uint32_t bits;           // of a value: 8, 16 or 32
  uint32_t bins;           // symbols from kFirstBin on; a model that codes the sign has as many again
  int32_t origin;          // the first bin of a magnitude, or the level of a delta's first context
  uint32_t sign_bits;      // magnitude: 1 if the top bit is a sign, and is left raw
  uint32_t shift;          // magnitude: the bits below a bin. Float delta: the bits below the exponent
  uint32_t precision;      // deltas: each doubling is cut into 2^precision bins
  uint32_t context_shift;  // deltas: a context spans 2^context_shift levels
  uint32_t contexts;
  uint32_t uses_base;  // deltas: 1 to predict from the base, 0 to predict `centre`
  uint32_t centre;
};

// A run of values that is a whole number of rounds, a round being one value for each lane.
template <class Byte>
struct Tile {
  Byte* values;
  const uint8_t* base;
  const int16_t* sides;
  size_t count;
  bool dead_may_vary;
};

// Encoding looks up `context * kMaxSymbols + symbol`, and finds `start << 16 | frequency`.
// Decoding looks up `context * kSlots + slot`, and finds `frequency - 1 << 20 | symbol << 12 | slot - start`.
using Lookup = const uint32_t*;

struct Lanes {
  uint32_t* states;
  size_t count;
};

// Sums over a row of `logs = (value & mask) >> shift`, of which zeros are left out.
struct RowSums {
  uint32_t logs, present, any_bits;
};

struct Matrix {
  const uint8_t* values;
  size_t width;  // bytes in a value
  size_t count, row_length;
  uint32_t mask, shift;
};

// Floats whose sign, and whose bits from `dead` up to `shift`, lie apart from the entropy coder's states.
struct Apart {
  uint32_t bits, shift, dead;
  uint32_t symbols;  // the first is the escape
};

// Static, since a shared copy could be the one compiled for another processor.
static inline uint32_t field_bits(Apart apart) { return apart.shift - apart.dead + 1; }
static inline size_t raw_bytes(Apart apart, size_t count) {
  return (count + apart.bits - 1) / apart.bits * (apart.bits / 8) * field_bits(apart);
}

// Up to a tile of such floats. A value's bin is its symbol plus its origin.
template <class Byte>
struct Run {
  Byte *symbols, *raws;
  const int16_t* origins;
  size_t count;
};

constexpr uint32_t kByteSlots = 256, kByteSymbols = 32, kFewestByteLanesLog2 = 6;
constexpr int32_t kMaxByteFrequency = 127;

struct ByteTable {
  using Column = uint8_t[2][kByteSymbols / 2];  // the even symbols, and the odd
  Column frequencies, starts;
  Column befores;                            // the slot before the start, with its top bit flipped
  Column reciprocal_lows, reciprocal_highs;  // of 65,535 over the frequency

  // For each slot: its symbol, that symbol's frequency, and how far the slot lies past its start.
  uint8_t slot_symbols[kByteSlots], slot_frequencies[kByteSlots], slot_offsets[kByteSlots];
};

struct ByteLanes {
  uint8_t* states;  // all the low bytes, and then all the high
  size_t count;
};

// The last three take whole rounds of symbols.
struct ApartKernels {
  void (*split)(Apart, const uint8_t* values, Run<uint8_t>);
  void (*join)(Apart, Run<const uint8_t>, uint8_t* values);
  // Returns how many there are. It may scribble on a few more places.
  size_t (*find_escapes)(const uint8_t* symbols, size_t count, uint16_t* places);
  // As those of `Kernels`, with at most a byte a value.
  uint8_t* (*encode)(const ByteTable&, const uint8_t* symbols, size_t count, ByteLanes, uint8_t* top);
  const uint8_t* (*decode)(const ByteTable&, uint8_t* symbols, size_t count, ByteLanes, const uint8_t* top);
};

struct Kernels {
  const char* name;
  size_t width;  // the number of lanes must be a multiple of this

  // If there is one, and it says so, decoding takes the encoder's entries and no slots are needed.
  bool (*searches_symbols)(const Model&, size_t lanes);

  // Pushes at most 6 bytes a value, last value first, and may scribble on 64 more. Returns the new top.
  uint8_t* (*encode)(const Model&, Lookup, Tile<const uint8_t>, Lanes, uint8_t* top);
  // Pops at most 6 bytes a value, and may read 64 above the top. Returns the new top.
  const uint8_t* (*decode)(const Model&, Lookup, Tile<uint8_t>, Lanes, const uint8_t* top);

  // sides[i] = rows[row] + columns[column], for `count` values from `start` on.
  void (*expand_sides)(const int16_t* rows, const int16_t* columns, size_t row_length, size_t start,
                       size_t count, int16_t* sides);
  void (*sum_rows)(const Matrix&, RowSums* rows);
  // Adds `log - row_means[row]` to each column's sum, over every `row_step`-th whole row.
  void (*sum_columns)(const Matrix&, const int32_t* row_means, size_t row_step, int32_t* columns);

  // To the nearest point, ties to even. What is not finite, or is beyond 32 bits, becomes 0.
  // Returns how many values did.
  size_t (*snap_to_grid)(const uint8_t* values, FloatType, size_t count, Grid, int32_t* integers);
  // Rounded once to the type, ties to even, and never past its largest finite value.
  void (*read_off_grid)(const int32_t* integers, size_t count, Grid, FloatType, uint8_t* values);

  void (*search_scales)(const BlockGrid&, const BlockSearch&);
  void (*search_codebook)(const Codebook&, const BlockSearch&);

  ApartKernels apart;

  uint32_t (*crc32c)(const uint8_t* data, size_t size);
};

extern const Kernels kPortable, kAvx2, kAvx512, kNeon;

}  // namespace weightsmith
