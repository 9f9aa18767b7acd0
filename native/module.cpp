// The Python module. It checks sizes, releases the GIL, and leaves the rest to the files beside it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "dispatch.hpp"
#include "errors.hpp"
#include "feedback.hpp"
#include "frames.hpp"
#include "golomb.hpp"
#include "planes.hpp"
#include "repeats.hpp"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace nb = nanobind;
using namespace nb::literals;
using namespace weightsmith;

namespace {

template <class T>
using Flat = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Stack = nb::ndarray<T, nb::ndim<3>, nb::c_contig, nb::device::cpu>;
using Bytes = Flat<const uint8_t>;
using Room = Flat<uint8_t>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

constexpr size_t kMaxRowLength = 1 << 16;

void check(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(fault);
}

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

Grid grid_of(size_t count, const Flat<const double>& rows, const Flat<const double>& columns,
             double divisor) {
  check(columns.size() > 0 && count <= rows.size() * columns.size(), "the grid is too small");
  return {rows.data(), columns.data(), columns.size(), divisor};
}

GolombCode golomb_code(size_t bytes, unsigned order, SignForm form) {
  check(bytes % 4 == 0 && order <= kMaxGolombOrder, "bad values or order");
  return {order, form};
}

// A large result takes its pages 2 MB at a time, as NumPy's arrays do: faults cost more than the coding.
void prefer_huge_pages([[maybe_unused]] uint8_t* data, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  const size_t skip = (0 - reinterpret_cast<uintptr_t>(data)) % 4096;
  madvise(data + skip, size - skip, MADV_HUGEPAGE);
#endif
}

// The bytes that `write(out)` makes in at most `room`. It runs without the GIL, and returns their size.
template <class Write>
nb::bytes written(size_t room, Write write) {
  nb::object whole = nb::steal(PyBytes_FromStringAndSize(nullptr, Py_ssize_t(room)));
  if (!whole.is_valid()) throw nb::python_error();
  uint8_t* const out = reinterpret_cast<uint8_t*>(PyBytes_AS_STRING(whole.ptr()));
  if (room >= 12 << 20) prefer_huge_pages(out, room);
  size_t size;
  {
    nb::gil_scoped_release unlocked;
    size = write(out);
  }
  PyObject* result = whole.release().ptr();
  if (_PyBytes_Resize(&result, Py_ssize_t(size)) != 0) throw nb::python_error();
  return nb::steal<nb::bytes>(result);
}

void bind_blocks(nb::module_& m) {
  nb::enum_<Number::Kind>(m, "Kind")
      .value("UNSIGNED", Number::kUnsigned)
      .value("SIGNED", Number::kSigned)
      .value("FLOAT", Number::kFloat);

  m.def(
      "encode_block",
      [](Bytes values, size_t width, Number::Kind kind, uint32_t mantissa_bits, size_t row_length,
         std::optional<Bytes> base, bool may_split) {
        const Block block{block_shape(values.size(), width, row_length, base),
                          number_of(width, kind, mantissa_bits), values.data(), base ? base->data() : nullptr,
                          may_split};
        return written(encoding_room(block.shape), [&](uint8_t* out) { return encode_block(block, out); });
      },
      "values"_a, "width"_a, "kind"_a, "mantissa_bits"_a, "row_length"_a, "base"_a.none(), "may_split"_a);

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

  m.def("has_repeats", [](const Bytes& data, size_t row_bytes) {
    check(data.size() >= 1024, "too few bytes");
    return has_repeats(data.data(), data.size(), row_bytes);
  });

  m.def("crc32c", [](const Bytes& data) { return kernels().crc32c(data.data(), data.size()); }, Unlocked());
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
}

void bind_golomb(nb::module_& m) {
  nb::enum_<SignForm>(m, "SignForm")
      .value("UNSIGNED", SignForm::kUnsigned)
      .value("H264", SignForm::kH264)
      .value("SIGN_BIT", SignForm::kSignBit);

  m.def(
      "golomb_bits",
      [](const Bytes& values, unsigned order, SignForm form) {
        return golomb_bits(values.data(), values.size() / 4, golomb_code(values.size(), order, form));
      },
      Unlocked());

  m.def("golomb_encode", [](Bytes values, unsigned order, SignForm form) {
    const GolombCode code = golomb_code(values.size(), order, form);
    constexpr size_t kLongestCode = 9;  // bytes; pages that stay untouched cost nothing
    const size_t count = values.size() / 4;
    return written(count * kLongestCode + 8,
                   [&](uint8_t* out) { return golomb_encode(values.data(), count, code, out); });
  });

  m.def(
      "golomb_decode",
      [](const Bytes& data, unsigned order, SignForm form, const Room& values) {
        const GolombCode code = golomb_code(values.size(), order, form);
        return golomb_decode(data.data(), data.size(), code, values.size() / 4, values.data());
      },
      "data"_a, "order"_a, "form"_a, "values"_a.noconvert(), Unlocked());
}

void bind_grids(nb::module_& m) {
  nb::enum_<FloatType>(m, "FloatType")
      .value("FLOAT16", FloatType::kFloat16)
      .value("BFLOAT16", FloatType::kBFloat16)
      .value("FLOAT32", FloatType::kFloat32)
      .value("FLOAT64", FloatType::kFloat64);

  using Steps = const Flat<const double>&;
  m.def(
      "snap_to_grid",
      [](const Bytes& values, FloatType type, Steps rows, Steps columns, double divisor,
         const Flat<int32_t>& integers) {
        const size_t count = integers.size();
        check(values.size() == count * width_of(type), "the sizes differ");
        return kernels().snap_to_grid(values.data(), type, count, grid_of(count, rows, columns, divisor),
                                      integers.data());
      },
      "values"_a, "type"_a, "rows"_a, "columns"_a, "divisor"_a, "integers"_a.noconvert(), Unlocked());

  m.def(
      "read_off_grid",
      [](const Flat<const int32_t>& integers, FloatType type, Steps rows, Steps columns, double divisor,
         const Room& values) {
        const size_t count = integers.size();
        check(values.size() == count * width_of(type), "the sizes differ");
        kernels().read_off_grid(integers.data(), count, grid_of(count, rows, columns, divisor), type,
                                values.data());
      },
      "integers"_a, "type"_a, "rows"_a, "columns"_a, "divisor"_a, "values"_a.noconvert(), Unlocked());
}

void bind_feedback(nb::module_& m) {
  m.def(
      "round_inputs",
      [](const Stack<float>& targets, const Stack<float>& errors, const Stack<const float>& steps,
         const Stack<const float>& shares, size_t start, size_t stop, float low, float high) {
        const size_t groups = targets.shape(0), inputs = targets.shape(1), outputs = targets.shape(2);
        check(errors.size() == targets.size() && steps.size() == targets.size(), "the sizes differ");
        check(shares.size() == groups * inputs * inputs && stop <= inputs, "the sizes differ");
        for (size_t group = 0; group < groups; ++group) {
          const size_t at = group * inputs * outputs;
          round_inputs({targets.data() + at, errors.data() + at, steps.data() + at,
                        shares.data() + group * inputs * inputs, inputs, outputs},
                       start, stop, low, high);
        }
      },
      "targets"_a.noconvert(), "errors"_a.noconvert(), "steps"_a.noconvert(), "shares"_a.noconvert(),
      "start"_a, "stop"_a, "low"_a, "high"_a, Unlocked());
}

// A BlockGrid that owns its arrays.
struct OwnedGrid {
  std::vector<float> table, firsts, seconds;
  BlockGrid grid;
};

void bind_search(nb::module_& m) {
  using Floats = std::vector<float>;
  nb::class_<Storable>(m, "Storable").def(nb::init<float, float, int>());
  nb::class_<OwnedGrid>(m, "BlockGrid")
      .def(
          "__init__",
          [](OwnedGrid* self, Floats levels, Storable scale, std::optional<Storable> offset, Floats firsts,
             Floats seconds) {
            check(levels.size() == 2 || levels.size() == kTableLevels, "bad levels");
            check(!firsts.empty() && firsts.size() % kTrialsAtOnce == 0 && seconds.size() == firsts.size(),
                  "bad trials");
            new (self) OwnedGrid{std::move(levels), std::move(firsts), std::move(seconds), {}};
            const Floats& table = self->table;
            self->grid = {table.front(),
                          table.back(),
                          table.size() > 2 ? table.data() : nullptr,
                          offset.has_value(),
                          scale,
                          offset.value_or(Storable{0, 0, 24}),
                          self->firsts.data(),
                          self->seconds.data(),
                          self->firsts.size()};
          },
          "levels"_a, "scale"_a, "offset"_a.none(), "firsts"_a, "seconds"_a);

  m.def(
      "search_scales",
      [](const OwnedGrid& owned, const Stack<float>& targets, const Stack<float>& errors,
         const Stack<float>& sides, const Stack<const float>& columns,
         const std::optional<Stack<const float>>& shares, size_t start, size_t stop) {
        const size_t groups = targets.shape(0), inputs = targets.shape(1), outputs = targets.shape(2);
        check(errors.size() == targets.size() && sides.size() == groups * 2 * outputs &&
                  columns.size() == groups * 2 * inputs &&
                  (!shares || shares->size() == groups * inputs * inputs),
              "the sizes differ");
        check(start < stop && stop <= inputs && stop - start <= kLongestBlock, "bad block");
        for (size_t group = 0; group < groups; ++group) {
          const size_t row = group * inputs + start;
          float* const scales = sides.data() + 2 * group * outputs;
          const float* const gains = columns.data() + 2 * group * inputs + start;
          kernels().search_scales(owned.grid, {targets.data() + row * outputs, errors.data() + row * outputs,
                                               scales, scales + outputs, gains, gains + inputs,
                                               shares ? shares->data() + row * inputs + start : nullptr,
                                               stop - start, outputs, inputs});
        }
      },
      "grid"_a, "targets"_a.noconvert(), "errors"_a.noconvert(), "sides"_a.noconvert(),
      "columns"_a.noconvert(), "shares"_a.noconvert().none(), "start"_a, "stop"_a, Unlocked());
}

}  // namespace

NB_MODULE(_native, m) {
  nb::exception<Corrupt>(m, "CorruptError");
  bind_blocks(m);
  bind_planes(m);
  bind_golomb(m);
  bind_grids(m);
  bind_feedback(m);
  bind_search(m);

  m.def("usable_kernels", [] {
    nb::list names;
    for (const Kernels* usable : usable_kernels()) names.append(usable->name);
    return names;
  });
  m.def("choose_kernels", choose_kernels);
}
