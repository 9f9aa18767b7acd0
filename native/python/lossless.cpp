#include "../dispatch.hpp"
#include "../frames.hpp"
#include "../planes.hpp"
#include "../repeats.hpp"
#include "bindings.hpp"

namespace weightsmith {
namespace {

constexpr size_t kMaxRowLength = 1 << 16;

Shape shape_of(size_t bytes, size_t width, size_t row_length) {
  check((width == 1 || width == 2 || width == 4 || width == 8) && bytes % width == 0, "bad width");
  check(0 < row_length && row_length <= kMaxRowLength, "bad row length");
  return {width, bytes / width, row_length};
}

Shape block_shape(size_t bytes, size_t width, size_t row_length, const std::optional<Bytes>& base) {
  check(!base || base->size() == bytes, "the base has another size");
  const Shape shape = shape_of(bytes, width, row_length);
  check(0 < shape.count && shape.count <= kMaxBlockValues, "bad block size");
  return shape;
}

Layout layout_of(size_t bytes, size_t width, size_t row_length, size_t block_values, unsigned threads) {
  check(threads > 0, "no threads");
  check(0 < block_values && block_values <= kMaxBlockValues, "bad block size");
  return {shape_of(bytes, width, row_length), block_values};
}

Number number_of(size_t width, Number::Kind kind, uint32_t mantissa_bits) {
  const size_t least = width == 8 ? 34 : width == 1 ? 0 : 2;
  check(kind != Number::kFloat || (least <= mantissa_bits && mantissa_bits < 8 * width), "bad mantissa");
  return {kind, mantissa_bits};
}

void bind_blocks(nb::module_& m) {
  nb::enum_<Number::Kind>(m, "Kind")
      .value("UNSIGNED", Number::kUnsigned)
      .value("SIGNED", Number::kSigned)
      .value("FLOAT", Number::kFloat);

  m.def(
      "encode_block",
      [](Bytes values, size_t width, Number::Kind kind, uint32_t mantissa_bits, size_t row_length,
         std::optional<Bytes> base) {
        const Block block{block_shape(values.size(), width, row_length, base),
                          number_of(width, kind, mantissa_bits), values.data(), base ? base->data() : nullptr,
                          /*may_split=*/true};
        return written(encoding_room(block.shape), [&](uint8_t* out) { return encode_block(block, out); });
      },
      "values"_a, "width"_a, "kind"_a, "mantissa_bits"_a, "row_length"_a, "base"_a.none());

  m.def(
      "decode_block",
      [](const Bytes& data, size_t width, size_t row_length, const std::optional<Bytes>& base,
         const Room& values) {
        const Shape shape = block_shape(values.size(), width, row_length, base);
        decode_block(data.data(), data.size(), shape, base ? base->data() : nullptr, values.data());
      },
      "data"_a, "width"_a, "row_length"_a, "base"_a.none(), "values"_a.noconvert(), Unlocked());

  // A record is a block's size and its checksums, as stored and as decoded. A shape is its bytes, width and
  // row length. Returns the offsets in `values` of the blocks that failed.
  m.def(
      "decode_checked",
      [](const Bytes& data, const Flat<const uint32_t>& records,
         const nb::ndarray<const uint32_t, nb::shape<-1, 3>, nb::c_contig>& shapes, const Room& values) {
        check(records.size() == shapes.size(), "the sizes differ");
        std::vector<size_t> failed;
        for (size_t i = 0, read = 0, written = 0; i < shapes.shape(0);
             read += records(3 * i), written += shapes(i++, 0)) {
          const Shape shape = block_shape(shapes(i, 0), shapes(i, 1), shapes(i, 2), std::nullopt);
          check(read + records(3 * i) <= data.size() && written + shape.bytes() <= values.size(),
                "the sizes differ");
          const Checksums sums{records(3 * i + 1), records(3 * i + 2)};
          if (!decode_checked(data.data() + read, records(3 * i), shape, sums, values.data() + written))
            failed.push_back(written);
        }
        return failed;
      },
      "data"_a, "records"_a, "shapes"_a, "values"_a.noconvert(), Unlocked());

  m.def("encode_frames",
        [](Bytes prefix, Bytes values, size_t width, Number::Kind kind, uint32_t mantissa_bits,
           size_t row_length, size_t block_values, unsigned threads) {
          const Layout layout = layout_of(values.size(), width, row_length, block_values, threads);
          const Number number = number_of(width, kind, mantissa_bits);
          return written(prefix.size() + frames_room(layout, threads), [&](uint8_t* out) {
            out = std::copy_n(prefix.data(), prefix.size(), out);
            return prefix.size() + encode_frames(values.data(), layout, number, threads, out);
          });
        });

  m.def(
      "decode_frames",
      [](const Bytes& data, size_t width, size_t row_length, size_t block_values, unsigned threads,
         const Room& values) {
        const Layout layout = layout_of(values.size(), width, row_length, block_values, threads);
        decode_frames(data.data(), data.size(), layout, threads, values.data());
      },
      "data"_a, "width"_a, "row_length"_a, "block_values"_a, "threads"_a, "values"_a.noconvert(), Unlocked());

  m.def("has_repeats", [](const Bytes& data, size_t width, size_t row_length) {
    const Shape shape = shape_of(data.size(), width, row_length);
    check(data.size() >= kFewestRepeatBytes, "too few bytes");
    return has_repeats(data.data(), data.size(), width, shape.row_length * width);
  });

  m.def(
      "crc32c", [](const Bytes& data) { return kernels().crc32c(data.data(), data.size()); }, Unlocked());
}

Records records_of(size_t bytes, size_t size, const Flat<const uint32_t>& order, Plane plane,
                   size_t numbers) {
  check(plane.bits && 8 % plane.bits == 0 && plane.shift + plane.bits <= 8, "bad bits");
  check(plane.stride && plane.size % plane.stride == 0 && plane.offset + plane.size <= size, "bad plane");
  check(size && bytes == order.size() * size && numbers == order.size() * plane.numbers(),
        "the sizes differ");
  const Records records{size, order.data(), order.size()};
  uint32_t last = 0;
  for (size_t i = 0; i < records.count; ++i) last = std::max(last, records.order[i]);
  check(last < records.count, "bad order");
  return records;
}

void bind_planes(nb::module_& m) {
  using Order = const Flat<const uint32_t>&;
  nb::class_<Plane>(m, "Plane").def(nb::init<size_t, size_t, size_t, size_t, unsigned>());
  m.def(
      "unpack_plane",
      [](const Bytes& data, size_t size, Order order, Plane plane, const Room& numbers) {
        unpack_plane(data.data(), records_of(data.size(), size, order, plane, numbers.size()), plane,
                     numbers.data());
      },
      "data"_a, "size"_a, "order"_a, "plane"_a, "numbers"_a.noconvert(), Unlocked());
  m.def(
      "pack_plane",
      [](const Bytes& numbers, size_t size, Order order, Plane plane, const Room& data) {
        pack_plane(numbers.data(), records_of(data.size(), size, order, plane, numbers.size()), plane,
                   data.data());
      },
      "numbers"_a, "size"_a, "order"_a, "plane"_a, "data"_a.noconvert(), Unlocked());
  m.def(
      "flip_negatives", [](const Room& numbers) { flip_negatives(numbers.data(), numbers.size()); },
      "numbers"_a.noconvert(), Unlocked());
  m.def(
      "order_by_class",
      [](const Bytes& scales, size_t per_row, const Flat<uint32_t>& order) {
        check(per_row && order.size() % per_row == 0 && scales.size() == 2 * order.size(),
              "the sizes differ");
        return order_by_class(scales.data(), order.size(), per_row, order.data());
      },
      "scales"_a, "per_row"_a, "order"_a.noconvert(), Unlocked());
}

}  // namespace

void bind_lossless(nb::module_& m) {
  bind_blocks(m);
  bind_planes(m);
}

}  // namespace weightsmith
