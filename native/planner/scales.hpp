// Finding the scales of a block's rows and columns, and its dead bits.
#pragma once

#include "../plan.hpp"

namespace weightsmith {

std::vector<RowSums> sum_rows(const Matrix& matrix);

// The low bits that are zero in `any_bits`, up to `most`.
uint32_t dead_bits(uint32_t any_bits, uint32_t most);

// Sets the bits that are dead in the whole block, and those of each row if it pays to list them.
void find_dead_bits(const std::vector<RowSums>& rows, size_t row_length, uint32_t most, Scales& scales);

// Each of these sets the levels of rows, of columns, of both or of neither: those that seem to save more than
// they take to list. It returns the bits a value that they seem to save.

// From logarithms in which `per_doubling` levels are a factor of two.
double find_levels(const Matrix& logs, const std::vector<RowSums>& rows, float per_doubling, Scales& scales);

// From sizes, many of which may be zero, at four levels for a factor of two.
double find_levels(const uint32_t* sizes, Shape shape, Scales& scales);

}  // namespace weightsmith
