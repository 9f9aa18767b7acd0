#include "apart.hpp"

#include <algorithm>

#include "bytes.hpp"
#include "scratch.hpp"
#include "sides.hpp"
#include "stack.hpp"

namespace weightsmith {
namespace {

// An escape is the symbol that its value would have had, plus this.
constexpr uint16_t kEscapeBias = 1 << 14;
// As floats with so short a mantissa, escapes have a bin each.
constexpr Number kEscapeNumber{Number::kFloat, kMantissaBitsInBin};
constexpr size_t kSizesBytes = 8;

Shape shape_of_escapes(size_t count) { return {2, count, kTile}; }

ByteTable table_of(const Sequence& frequencies) {
  ByteTable table{};
  for (uint32_t symbol = 0, start = 0; symbol < kByteSymbols; ++symbol) {
    const auto set = [&](ByteTable::Column& column, uint32_t entry) {
      column[symbol % 2][symbol / 2] = uint8_t(entry);
    };
    set(table.befores, (start - 1) ^ 0x80);
    if (symbol >= frequencies.size()) continue;
    const uint32_t frequency = frequencies[symbol];
    set(table.frequencies, frequency);
    set(table.starts, start);
    set(table.reciprocal_lows, 0xffff / frequency);
    set(table.reciprocal_highs, 0xffff / frequency >> 8);
    for (uint32_t offset = 0; offset < frequency; ++offset, ++start) {
      table.slot_symbols[start] = uint8_t(symbol);
      table.slot_frequencies[start] = uint8_t(frequency);
      table.slot_offsets[start] = uint8_t(offset);
    }
  }
  return table;
}

// What coding a tile needs, either way.
struct Workspace {
  Workspace(const ApartPlan& plan, Shape shape)
      : table(table_of(plan.frequencies)),
        lanes{states, size_t{1} << plan.lanes_log2},
        sides_(Sides::of_origins(plan.scales, plan.origin, shape)),
        origins_vary_(plan.scales.has_levels()),
        count_(shape.count) {
    if (!origins_vary_) std::fill_n(origins, kTile, int16_t(plan.origin));
  }

  // Returns the number of values in the tile.
  size_t move_to(size_t start) {
    const size_t count = std::min(kTile, count_ - start);
    if (origins_vary_) sides_.expand(start, count, origins);
    return count;
  }

  size_t in_whole_rounds(size_t count) const { return (count + lanes.count - 1) / lanes.count * lanes.count; }

  // The symbols that fill up the last round are set to 1, which is no escape.
  size_t find_escapes(size_t count) {
    std::fill(symbols + count, symbols + in_whole_rounds(count), 1);
    return kernels().apart.find_escapes(symbols, in_whole_rounds(count), places);
  }

  const ByteTable table;
  alignas(64) uint8_t states[2 * kMaxLanes], symbols[kTile];
  alignas(64) int16_t origins[kTile];
  uint16_t places[kTile + kOverreach];
  const ByteLanes lanes;

 private:
  const Sides sides_;
  const bool origins_vary_;
  const size_t count_;
};

template <class Value>
uint8_t* encode_as(const ApartPlan& plan, const Block& block, uint8_t* out, const uint8_t* limit) {
  const Apart apart = plan.apart;
  BitWriter header(out + kSizesBytes);
  write_plan(plan, header);
  uint8_t *const raws = header.finish(), *top = raws + raw_bytes(apart, block.shape.count);

  Workspace w(plan, block.shape);
  std::fill_n(std::fill_n(w.states, w.lanes.count, 0), w.lanes.count, 1);
  thread_local Scratch<uint16_t> escape_scratch;
  uint16_t *const end = escape_scratch.reserve(kMaxBlockValues) + kMaxBlockValues, *escapes = end;
  for (size_t tile = (block.shape.count + kTile - 1) / kTile; tile-- > 0;) {
    if (top > limit) return nullptr;
    const size_t start = tile * kTile, count = w.move_to(start);
    const uint8_t* const values = block.values + start * sizeof(Value);
    kernels().apart.split(apart, values, {w.symbols, raws + raw_bytes(apart, start), w.origins, count});
    const size_t found = w.find_escapes(count);
    escapes -= found;
    for (size_t i = 0; i < found; ++i) {
      const Value bin = Value(load<Value>(values, w.places[i]) << 1) >> 1 >> apart.shift;
      escapes[i] = uint16_t(bin - w.origins[w.places[i]] + kEscapeBias);
    }
    top = kernels().apart.encode(w.table, w.symbols, w.in_whole_rounds(count), w.lanes, top);
  }
  top = std::copy_n(w.states, 2 * w.lanes.count, top);

  const Shape shape = shape_of_escapes(end - escapes);
  thread_local Scratch<uint8_t> block_scratch;
  uint8_t* const inner = block_scratch.reserve(encoding_room(shape));
  const Block of_escapes{shape, kEscapeNumber, reinterpret_cast<const uint8_t*>(escapes), nullptr};
  const size_t size = shape.count ? encode_block(of_escapes, inner) : 0;
  if (limit - top < ptrdiff_t(size)) return nullptr;
  store(out, 0, uint32_t(shape.count));
  store(out, 1, uint32_t(size));
  return std::copy_n(inner, size, top);
}

template <class Value>
void decode_as(const uint8_t* data, size_t size, Shape shape, const uint16_t* escapes, size_t escapes_left,
               uint8_t* values) {
  BitReader header(data, size);
  const ApartPlan plan = read_apart_plan(header, shape);
  const Apart apart = plan.apart;
  const uint8_t* const raws = data + header.bytes_read();
  const size_t before_stack = header.bytes_read() + raw_bytes(apart, shape.count);
  require(before_stack <= size, "a block's raw bits are cut short");

  Workspace w(plan, shape);
  Stack stack(data + before_stack, size - before_stack, w.states, 2 * w.lanes.count);
  const uint8_t *const lows = w.states, *const highs = lows + w.lanes.count;
  require(std::count(highs, highs + w.lanes.count, 0) == 0, "a coder's state is out of range");
  for (size_t start = 0; start < shape.count; start += kTile, values += kTile * sizeof(Value)) {
    const size_t count = w.move_to(start);
    stack.pop([&](const uint8_t* top) {
      return kernels().apart.decode(w.table, w.symbols, w.in_whole_rounds(count), w.lanes, top);
    });
    kernels().apart.join(apart, {w.symbols, raws + raw_bytes(apart, start), w.origins, count}, values);
    const size_t found = w.find_escapes(count);
    require(found <= escapes_left, "a block has too few escapes");
    for (size_t i = 0; i < found; ++i) {
      const size_t place = w.places[i];
      const uint32_t joined = w.origins[place], bin = joined + escapes[i] - kEscapeBias;
      store(values, place, Value(load<Value>(values, place) ^ (joined ^ bin) << apart.shift));
    }
    escapes += found;
    escapes_left -= found;
  }
  const auto all_are = [&](const uint8_t* bytes, uint8_t byte) {
    return size_t(std::count(bytes, bytes + w.lanes.count, byte)) == w.lanes.count;
  };
  stack.finish(escapes_left == 0 && all_are(lows, 0) && all_are(highs, 1));
}

}  // namespace

uint8_t* encode_apart(const ApartPlan& plan, const Block& block, uint8_t* out, const uint8_t* limit) {
  return (block.shape.width == 2 ? encode_as<uint16_t> : encode_as<uint32_t>)(plan, block, out, limit);
}

void decode_apart(const uint8_t* data, size_t size, Shape shape, uint8_t* values) {
  require(size >= kSizesBytes && (shape.width == 2 || shape.width == 4), "a block is malformed");
  const size_t count = load<uint32_t>(data, 0), inner_size = load<uint32_t>(data, 1);
  require(count <= shape.count && inner_size <= size - kSizesBytes && !count == !inner_size,
          "a block's escapes are malformed");
  thread_local Scratch<uint16_t> scratch;
  uint16_t* const escapes = scratch.reserve(count);
  if (count) {
    decode_inner_block(data + size - inner_size, inner_size, shape_of_escapes(count), nullptr,
                       reinterpret_cast<uint8_t*>(escapes));
  }
  const auto decode = shape.width == 2 ? decode_as<uint16_t> : decode_as<uint32_t>;
  decode(data + kSizesBytes, size - kSizesBytes - inner_size, shape, escapes, count, values);
}

}  // namespace weightsmith
