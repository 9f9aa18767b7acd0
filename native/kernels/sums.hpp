// Passes over a block's rows and columns: plain loops that the compiler vectorises for each instruction set.
#pragma once

#include "../bytes.hpp"
#include "kernels.hpp"

namespace weightsmith {
namespace {

void expand_sides(const int16_t* rows, const int16_t* __restrict columns, size_t row_length, size_t start,
                  size_t count, int16_t* __restrict sides) {
  rows += start / row_length;
  for (size_t column = start % row_length; count > 0; column = 0) {
    const size_t run = count < row_length - column ? count : row_length - column;
    const int16_t row = *rows++;
    for (size_t i = 0; i < run; ++i) sides[i] = int16_t(row + columns[column + i]);
    sides += run;
    count -= run;
  }
}

void sum_rows(const Matrix& matrix, RowSums* rows) {
  const Matrix m = matrix;
  with_word(m.width, [&](auto word) {
    for (size_t start = 0; start < m.count; start += m.row_length) {
      const size_t stop = m.count - start < m.row_length ? m.count : start + m.row_length;
      uint32_t logs = 0, present = 0, any_bits = 0;
      for (size_t i = start; i < stop; ++i) {
        const uint32_t value = load<decltype(word)>(m.values, i);
        logs += (value & m.mask) >> m.shift;
        present += (value & m.mask) != 0;
        any_bits |= value;
      }
      *rows++ = {logs, present, any_bits};
    }
  });
}

void sum_columns(const Matrix& matrix, const int32_t* row_means, size_t row_step,
                 int32_t* __restrict columns) {
  const Matrix m = matrix;
  with_word(m.width, [&](auto word) {
    for (size_t row = 0; row < m.count / m.row_length; row += row_step) {
      const uint8_t* values = m.values + row * m.row_length * sizeof word;
      const int32_t mean = row_means[row];
      for (size_t i = 0; i < m.row_length; ++i) {
        const uint32_t magnitude = load<decltype(word)>(values, i) & m.mask;
        columns[i] += magnitude ? int32_t(magnitude >> m.shift) - mean : 0;
      }
    }
  });
}

}  // namespace
}  // namespace weightsmith
