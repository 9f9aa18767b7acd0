// The bytes that a decoder pops. The kernels check no bounds, so that is done here, a tile at a time.
#pragma once

#include <cstring>
#include <vector>

#include "errors.hpp"
#include "kernels/kernels.hpp"

namespace weightsmith {

// The most that a tile pushes or pops, and how far above the top a kernel may write or read.
constexpr size_t kReach = 6 * kTile, kOverreach = 64;

class Stack {
 public:
  // The lanes' states follow it, and cover what vectors read above the top.
  Stack(const uint8_t* data, size_t size, void* states, size_t states_size) : bottom_(data) {
    require(size >= states_size, "the coder's states are cut short");
    top_ = data + size - states_size;
    std::memcpy(states, top_, states_size);
  }

  // `decode(top)` pops the bytes of a tile, and returns the new top.
  template <class Decode>
  void pop(Decode decode) {
    if (const size_t left = top_ - bottom_; left < kReach && !has_moved_) move_to_padding(left);
    top_ = decode(top_);
    require(top_ >= bottom_, "the coded values end too soon");
  }

  void finish(bool states_are_at_rest) const {
    require(top_ == bottom_ && states_are_at_rest, "the coded values do not end where they should");
  }

 private:
  void move_to_padding(size_t left) {
    thread_local std::vector<uint8_t> padded(2 * kReach + kOverreach);
    bottom_ = static_cast<uint8_t*>(std::memcpy(padded.data() + kReach, bottom_, left));
    top_ = bottom_ + left;
    has_moved_ = true;
  }

  const uint8_t *bottom_, *top_;
  bool has_moved_ = false;
};

}  // namespace weightsmith
