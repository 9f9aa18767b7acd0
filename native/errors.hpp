#pragma once

#include <stdexcept>

namespace weightsmith {

// Coded data that breaks the format. Decoders throw this, and never read or write out of bounds.
struct Corrupt : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const char* fault) {
  if (!holds) throw Corrupt(fault);
}

}  // namespace weightsmith
