// A block's values, coded by a plan: a stack of 16-bit words, and then each lane's state.
#pragma once

#include "plan.hpp"

namespace weightsmith {

// How far past its limit the encoder may write.
size_t rans_slack();

// Returns the end of what it wrote, or null if that would lie past `limit`.
uint8_t* rans_encode(const Plan& plan, const Block& block, uint8_t* out, const uint8_t* limit);

// Throws Corrupt.
void rans_decode(const Plan& plan, const uint8_t* data, size_t size, Shape shape, const uint8_t* base,
                 uint8_t* values);

}  // namespace weightsmith
