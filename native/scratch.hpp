#pragma once

#include <cstddef>
#include <memory>

namespace weightsmith {

// Memory that is never cleared, and is kept for its next use: fresh pages cost as much as coding them.
template <class T>
class Scratch {
 public:
  T* reserve(size_t count) {
    if (count > capacity_) {
      data_.reset(new T[count]);
      capacity_ = count;
    }
    return data_.get();
  }

 private:
  std::unique_ptr<T[]> data_;
  size_t capacity_ = 0;
};

}  // namespace weightsmith
