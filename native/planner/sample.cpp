#include "sample.hpp"

#include "../bytes.hpp"
#include "../sides.hpp"

namespace weightsmith {

Sample::Sample(const Block& block, size_t wanted) : shape_(block.shape), run_(32) {
  if (2 * wanted >= shape_.count) {
    run_ = shape_.count;
    starts_ = {0};
  } else {
    // One run from each stretch. Steps of the golden ratio within them cannot fall in with the columns.
    const size_t runs = wanted / run_, stretch = shape_.count / runs;
    starts_.resize(runs);
    uint32_t phase = 0;
    for (size_t i = 0; i < runs; ++i) {
      phase += 0x9e3779b9;
      starts_[i] = i * stretch + (uint64_t{phase} * (stretch - run_) >> 32);
    }
  }
  values = take(block.values);
  if (block.base) bases = take(block.base);
}

std::vector<uint32_t> Sample::take(const uint8_t* data) const {
  std::vector<uint32_t> taken(starts_.size() * run_);
  with_word(shape_.width, [&, run = run_, out = taken.data()](auto word) mutable {
    for (const size_t start : starts_) {
      for (size_t i = 0; i < run; ++i) out[i] = load<decltype(word)>(data, start + i);
      out += run;
    }
  });
  return taken;
}

std::vector<int16_t> Sample::sides(const Scales& scales) const {
  std::vector<int16_t> sides(size(), int16_t(scales.dead));
  if (scales.varies()) {
    const Sides all(scales, shape_);
    for (size_t i = 0; i < starts_.size(); ++i) all.expand(starts_[i], run_, sides.data() + i * run_);
  }
  return sides;
}

}  // namespace weightsmith
