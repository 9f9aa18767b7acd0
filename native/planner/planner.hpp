// Choosing how to code a block, from a sample and with no trial encoding.
#pragma once

#include <optional>

#include "sample.hpp"

namespace weightsmith {

// A plan, and an estimate of the bits that it takes, apart from the lanes' states.
struct Candidate {
  Plan plan;
  double bits;
};

Candidate plan_magnitudes(const Block& block, const Sample& sample);
Candidate plan_float_deltas(const Block& block, const Sample& sample);
Candidate plan_integer_deltas(const Block& block, const Sample& sample, bool uses_base);

// The best of those that suit the block.
Candidate choose_plan(const Block& block, const Sample& sample);

size_t sample_size(const Block& block);

// The plan remade for the fast mode, if that costs next to nothing in size.
std::optional<ApartPlan> plan_apart(const Block& block, const Plan& plan);

}  // namespace weightsmith
