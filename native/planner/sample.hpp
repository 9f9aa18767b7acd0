// The values from which a block's model is chosen.
#pragma once

#include <vector>

#include "../plan.hpp"

namespace weightsmith {

class Sample {
 public:
  // About `wanted` values in short runs spread over the block, or all of them if there are not many more.
  Sample(const Block& block, size_t wanted);

  size_t size() const { return values.size(); }
  bool complete() const { return size() == shape_.count; }
  double weight() const { return double(shape_.count) / size(); }  // the values that each stands for

  std::vector<int16_t> sides(const Scales& scales) const;

  std::vector<uint32_t> values, bases;

 private:
  std::vector<uint32_t> take(const uint8_t* data) const;

  Shape shape_;
  size_t run_;
  std::vector<size_t> starts_;
};

}  // namespace weightsmith
