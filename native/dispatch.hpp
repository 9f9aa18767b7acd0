// Which instruction set is in use.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.hpp"

namespace weightsmith {

// Those that this processor runs, the fastest last.
const std::vector<const Kernels*>& usable_kernels();

// The fastest, unless another has been chosen.
const Kernels& kernels();

// For tests and benchmarks. Throws std::invalid_argument if the name is not that of usable kernels.
void choose_kernels(std::string_view name);

}  // namespace weightsmith
