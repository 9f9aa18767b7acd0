// A quick look for what zstd would find and a coder of single values would not.
#pragma once

#include <cstddef>
#include <cstdint>

namespace weightsmith {

constexpr size_t kFewestRepeatBytes = 16 << 10;

// Whether rows recur, or a pattern does, or values do. `size` is at least `kFewestRepeatBytes`.
bool has_repeats(const uint8_t* data, size_t size, size_t width, size_t row_bytes);

}  // namespace weightsmith
