#include "../dispatch.hpp"
#include "../feedback.hpp"
#include "../golomb.hpp"
#include "bindings.hpp"

namespace weightsmith {
namespace {

template <class T>
using Stack = nb::ndarray<T, nb::ndim<3>, nb::c_contig, nb::device::cpu>;

Grid grid_of(size_t count, const Flat<const double>& rows, const Flat<const double>& columns,
             double divisor) {
  check(columns.size() > 0 && count <= rows.size() * columns.size(), "the grid is too small");
  return {rows.data(), columns.data(), columns.size(), divisor};
}

GolombCode golomb_code(size_t bytes, unsigned order, SignForm form) {
  check(bytes % 4 == 0 && order <= kMaxGolombOrder, "bad values or order");
  return {order, form};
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

  void search(const BlockSearch& block) const {
    check(block.inputs <= kLongestBlock, "bad block");
    kernels().search_scales(grid, block);
  }
};

struct OwnedCodebook {
  std::vector<float> entries;
  Codebook codebook;

  void search(const BlockSearch& block) const {
    check(block.inputs <= kLongestCodedBlock && block.inputs % kLongestEntry == 0, "bad block");
    kernels().search_codebook(codebook, block);
  }
};

template <class Owned>
void bind_search_of(nb::module_& m) {
  m.def(
      "search_scales",
      [](const Owned& owned, const Stack<float>& targets, const Stack<float>& errors,
         const Stack<float>& sides, const Stack<const float>& costs,
         const std::optional<Stack<const float>>& shares, size_t start, size_t stop) {
        const size_t groups = targets.shape(0), inputs = targets.shape(1), outputs = targets.shape(2);
        check(errors.size() == targets.size() && sides.size() == groups * 2 * outputs &&
                  costs.size() == groups * inputs &&
                  (!shares || shares->size() == groups * inputs * inputs),
              "the sizes differ");
        check(start < stop && stop <= inputs, "bad block");
        for (size_t group = 0; group < groups; ++group) {
          const size_t row = group * inputs + start;
          float* const scales = sides.data() + 2 * group * outputs;
          owned.search({targets.data() + row * outputs, errors.data() + row * outputs, scales,
                        scales + outputs, costs.data() + row,
                        shares ? shares->data() + row * inputs + start : nullptr, stop - start, outputs,
                        inputs});
        }
      },
      "grid"_a, "targets"_a.noconvert(), "errors"_a.noconvert(), "sides"_a.noconvert(),
      "costs"_a.noconvert(), "shares"_a.noconvert().none(), "start"_a, "stop"_a, Unlocked());
}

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

  nb::class_<OwnedCodebook>(m, "Codebook")
      .def(
          "__init__",
          [](OwnedCodebook* self, Floats entries, size_t length, bool has_parity) {
            check(length == kLongestEntry || length == kLongestEntry / 2, "bad length");
            const size_t count = entries.size() / length;
            check(count > 0 && count <= kMostEntries && count % kShelves == 0, "bad entries");
            new (self) OwnedCodebook{std::move(entries), {}};
            self->codebook = {self->entries.data(), length, count, has_parity};
          },
          "entries"_a, "length"_a, "has_parity"_a);

  bind_search_of<OwnedGrid>(m);
  bind_search_of<OwnedCodebook>(m);
}

}  // namespace

void bind_lossy(nb::module_& m) {
  bind_golomb(m);
  bind_grids(m);
  bind_feedback(m);
  bind_search(m);
}

}  // namespace weightsmith
