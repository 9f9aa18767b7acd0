#include "block.hpp"

#include <algorithm>

#include "apart.hpp"
#include "bytes.hpp"
#include "dispatch.hpp"
#include "palette.hpp"
#include "planner/planner.hpp"
#include "rans.hpp"

namespace weightsmith {
namespace {

// A block's first byte. Four are in the order of ModelKind. An archive has 9 and 10 for modes of its own.
enum Mode : uint8_t {
  kStored,
  kConstant,
  kSameAsBase,
  kHalves,
  kPalette,
  kMagnitude,
  kSkewed,
  kFloatDelta,
  kIntegerDelta,
  kApart = 12
};

// A block inside another has narrower values, which bounds the nesting.
Shape with_width(Shape shape, size_t width) { return {width, shape.count, shape.row_length}; }

// Words 0 (low) or 1 (high) of 8-byte values.
std::vector<uint8_t> half_of(const uint8_t* values, size_t count, size_t half) {
  std::vector<uint8_t> words(values ? 4 * count : 0);
  for (size_t i = 0; i < words.size() / 4; ++i) store(words.data(), i, load<uint32_t>(values, 2 * i + half));
  return words;
}

// Each of these returns the end of what it wrote after the mode, or null if storing the values is smaller.

uint8_t* encode_halves(const Block& block, uint8_t* out) {
  const Number whole = block.number;
  const Number numbers[2] = {
      {whole.kind == Number::kSigned ? Number::kSigned : Number::kUnsigned, 0},
      {whole.kind, whole.kind == Number::kFloat ? whole.mantissa_bits - 32 : 0},
  };
  uint8_t* end = out + 4;
  for (const size_t half : {0, 1}) {
    const auto values = half_of(block.values, block.shape.count, half);
    const auto base = half_of(block.base, block.shape.count, half);
    const size_t size = encode_block(
        {with_width(block.shape, 4), numbers[half], values.data(), block.base ? base.data() : nullptr}, end);
    if (half == 0) store(out, 0, uint32_t(size));
    end += size;
  }
  return end;
}

uint8_t* encode_palette(const Palette& palette, Shape shape, uint8_t* out) {
  store(out, 0, uint16_t(palette.values.size()));
  out += 2;
  for (const uint32_t value : palette.values) {
    std::memcpy(out, &value, shape.width);
    out += shape.width;
  }
  const Shape indices = with_width(shape, index_width(palette.values.size()));
  return out + encode_block({indices, {Number::kUnsigned, 0}, palette.indices.data(), nullptr}, out);
}

uint8_t* encode_body(const Block& block, uint8_t& mode, uint8_t* out) {
  const Shape shape = block.shape;
  if (std::memcmp(block.values, block.values + shape.width, shape.bytes() - shape.width) == 0) {
    mode = kConstant;
    return std::copy_n(block.values, shape.width, out);
  }
  if (block.base && std::memcmp(block.values, block.base, shape.bytes()) == 0) {
    mode = kSameAsBase;
    return out;
  }
  if (shape.width == 8) {
    mode = kHalves;
    return encode_halves(block, out);
  }
  const Sample sample(block, sample_size(block));
  const Candidate best = choose_plan(block, sample);
  const double stored_bits = 8.0 * shape.bytes();
  if (const auto palette = find_palette(block, sample, std::min(best.bits, stored_bits))) {
    mode = kPalette;
    return encode_palette(*palette, shape, out);
  }
  if (best.bits >= stored_bits) return nullptr;
  if (const auto apart = block.may_split ? plan_apart(block, best.plan) : std::nullopt) {
    mode = kApart;
    return encode_apart(*apart, block, out, out + shape.bytes());
  }
  mode = uint8_t(kMagnitude + int(best.plan.model.kind));
  BitWriter header(out);
  write_plan(best.plan, header);
  return rans_encode(best.plan, block, header.finish(), out + shape.bytes());
}

void decode_halves(const uint8_t* data, size_t size, Shape shape, const uint8_t* base, uint8_t* values) {
  require(shape.width == 8 && size >= 4 && load<uint32_t>(data) <= size - 4,
          "a block of halves is malformed");
  const size_t bounds[3] = {4, 4 + size_t{load<uint32_t>(data)}, size};
  std::vector<uint8_t> words(4 * shape.count);
  for (const size_t half : {0, 1}) {
    const auto base_words = half_of(base, shape.count, half);
    decode_inner_block(data + bounds[half], bounds[half + 1] - bounds[half], with_width(shape, 4),
                       base ? base_words.data() : nullptr, words.data());
    for (size_t i = 0; i < shape.count; ++i) store(values, 2 * i + half, load<uint32_t>(words.data(), i));
  }
}

void decode_palette(const uint8_t* data, size_t size, Shape shape, uint8_t* values) {
  require(size >= 2, "a palette is cut short");
  const size_t colours = load<uint16_t>(data), start = 2 + colours * shape.width;
  const Shape narrow = with_width(shape, index_width(colours));
  require(colours > 0 && start <= size && narrow.width < shape.width && shape.width < 8,
          "a palette is malformed");
  std::vector<uint8_t> indices(narrow.bytes());
  decode_inner_block(data + start, size - start, narrow, nullptr, indices.data());
  with_word(narrow.width, [&, indices = indices.data()](auto index_word) {
    with_word(shape.width, [&](auto word) {
      for (size_t i = 0; i < shape.count; ++i) {
        const size_t index = load<decltype(index_word)>(indices, i);
        require(index < colours, "an index is outside its palette");
        store(values, i, load<decltype(word)>(data + 2, index));
      }
    });
  });
}

void fill(uint8_t* values, const uint8_t* value, Shape shape) {
  std::memcpy(values, value, shape.width);
  for (size_t done = shape.width; done < shape.bytes(); done *= 2) {
    std::memcpy(values + done, values, std::min(done, shape.bytes() - done));
  }
}

}  // namespace

size_t encoding_room(Shape shape) {
  return 16 + shape.bytes() + std::min(shape.count, kMaxPalette) * shape.width + plan_room(shape) +
         rans_slack();
}

size_t encode_block(const Block& block, uint8_t* out) {
  const uint8_t* end = encode_body(block, out[0], out + 1);
  if (end && size_t(end - out) <= block.shape.bytes()) return end - out;
  out[0] = kStored;
  std::memcpy(out + 1, block.values, block.shape.bytes());
  return 1 + block.shape.bytes();
}

void decode_block(const uint8_t* data, size_t size, Shape shape, const uint8_t* base, uint8_t* values) {
  if (size > 0 && *data == kApart) return decode_apart(data + 1, size - 1, shape, values);
  decode_inner_block(data, size, shape, base, values);
}

bool decode_checked(const uint8_t* data, size_t size, Shape shape, Checksums sums, uint8_t* values) try {
  if (kernels().crc32c(data, size) != sums.stored) return false;
  decode_block(data, size, shape, nullptr, values);
  return kernels().crc32c(values, shape.bytes()) == sums.content;
} catch (const Corrupt&) {
  return false;
}

void decode_inner_block(const uint8_t* data, size_t size, Shape shape, const uint8_t* base, uint8_t* values) {
  require(size > 0, "a block is empty");
  const uint8_t mode = *data++;
  --size;
  switch (mode) {
    case kStored:
      require(size == shape.bytes(), "a stored block has the wrong size");
      std::memcpy(values, data, size);
      return;
    case kConstant:
      require(size == shape.width, "a constant block has the wrong size");
      return fill(values, data, shape);
    case kSameAsBase:
      require(size == 0 && base, "a block needs a base");
      std::memcpy(values, base, shape.bytes());
      return;
    case kHalves:
      return decode_halves(data, size, shape, base, values);
    case kPalette:
      return decode_palette(data, size, shape, values);
    default:
      require(mode <= kIntegerDelta && shape.width < 8, "a block's mode is unknown");
      BitReader header(data, size);
      const Plan plan = read_plan(header, ModelKind(mode - kMagnitude), shape);
      require(base || !plan.model.uses_base, "a block needs a base");
      return rans_decode(plan, data + header.bytes_read(), size - header.bytes_read(), shape, base, values);
  }
}

}  // namespace weightsmith
