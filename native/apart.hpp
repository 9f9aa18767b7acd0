// The fast mode for floats. Raw bits, symbols and the rare bins that have no symbol each lie apart.
#pragma once

#include "plan.hpp"

namespace weightsmith {

// Returns the end of what it wrote, or null if that would lie past `limit`. It may write `rans_slack` more.
uint8_t* encode_apart(const ApartPlan& plan, const Block& block, uint8_t* out, const uint8_t* limit);

// Throws Corrupt.
void decode_apart(const uint8_t* data, size_t size, Shape shape, uint8_t* values);

}  // namespace weightsmith
