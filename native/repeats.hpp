// A quick look for what zstd would find and a coder of single values would not.
#pragma once

#include <cstddef>
#include <cstdint>

namespace weightsmith {

// Whether rows recur, or a pattern does. `size` is at least a kibibyte.
bool has_repeats(const uint8_t* data, size_t size, size_t row_bytes);

}  // namespace weightsmith
