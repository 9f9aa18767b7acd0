#include "scales.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "../dispatch.hpp"

namespace weightsmith {
namespace {

// The variance, in squared nats, that one normal value adds to an estimate of the logarithm of its scale.
constexpr float kNoiseOfLogs = 1.23f, kNoiseOfSizes = 0.57f;
constexpr size_t kFewestInLine = 8, kRowsForColumns = 256;

// Rounds `logs`, one for each row or column, to `levels` if that pays, and returns the bits a value saved.
double keep_if_it_pays(const std::vector<float>& logs, float noise, float per_doubling, int32_t most,
                       size_t count, Sequence& levels) {
  const float nats = std::log(2.0f) / per_doubling;
  float sum = 0, squares = 0;
  for (const float log : logs) {
    sum += log;
    squares += log * log;
  }
  const float mean = sum / logs.size(), variance = (squares / logs.size() - mean * mean) * nats * nats;
  if (variance <= noise) return 0;

  const double saved = 0.5 * std::log2(1 + 2 * (variance - noise));
  if (saved * count <= logs.size()) return 0;
  const float trust = 1 - noise / variance;
  Sequence rounded(logs.size());
  for (size_t i = 0; i < logs.size(); ++i) {
    const float level = std::clamp((logs[i] - mean) * trust, float(-most), float(most));
    rounded[i] = int32_t(level + (most + 0.5f)) - most;
  }
  const double net = saved - double(sequence_bits(rounded)) / count;
  if (net <= 0) return 0;
  levels = std::move(rounded);
  return net;
}

}  // namespace

std::vector<RowSums> sum_rows(const Matrix& matrix) {
  std::vector<RowSums> rows((matrix.count + matrix.row_length - 1) / matrix.row_length);
  kernels().sum_rows(matrix, rows.data());
  return rows;
}

uint32_t dead_bits(uint32_t any_bits, uint32_t most) {
  return any_bits ? std::min(bit_width(any_bits & (0 - any_bits)) - 1, most) : most;
}

void find_dead_bits(const std::vector<RowSums>& rows, size_t row_length, uint32_t most, Scales& scales) {
  scales.dead = most;
  for (const RowSums& row : rows) scales.dead = dead_bits(row.any_bits, scales.dead);
  Sequence more(rows.size());
  size_t saved = 0;
  for (size_t r = 0; r < rows.size(); ++r) {
    more[r] = rows[r].present ? dead_bits(rows[r].any_bits, most) - scales.dead : 0;
    saved += more[r] * std::min<size_t>(rows[r].present, row_length);
  }
  if (saved > rows.size() && saved > sequence_bits(more)) scales.row_dead = std::move(more);
}

double find_levels(const Matrix& logs, const std::vector<RowSums>& rows, float per_doubling, Scales& scales) {
  uint64_t total = 0, present = 0;
  for (const RowSums& row : rows) {
    total += row.logs;
    present += row.present;
  }
  if (rows.size() < 2 || present == 0) return 0;
  const float mean = float(total) / present, density = float(present) / logs.count;
  std::vector<float> row_logs(rows.size());
  Sequence row_means(rows.size());
  for (size_t r = 0; r < rows.size(); ++r) {
    row_logs[r] = rows[r].present ? float(rows[r].logs) / rows[r].present - mean : 0;
    row_means[r] = int32_t(row_logs[r] + mean + 0.5f);
  }
  double saved = 0;
  if (logs.row_length >= kFewestInLine) {
    const float noise = kNoiseOfLogs / (density * logs.row_length);
    saved += keep_if_it_pays(row_logs, noise, per_doubling, kMaxRowLevel, present, scales.row_levels);
  }

  const size_t whole_rows = logs.count / logs.row_length,
               step = std::max<size_t>(1, whole_rows / kRowsForColumns);
  if (whole_rows >= kFewestInLine) {
    Sequence sums(logs.row_length);
    kernels().sum_columns(logs, row_means.data(), step, sums.data());
    const float seen = density * ((whole_rows + step - 1) / step);
    std::vector<float> column_logs(sums.size());
    for (size_t c = 0; c < sums.size(); ++c) column_logs[c] = sums[c] / seen;
    saved += keep_if_it_pays(column_logs, kNoiseOfLogs / seen, per_doubling, kMaxColumnLevel, present,
                             scales.column_levels);
  }
  return saved;
}

double find_levels(const uint32_t* sizes, Shape shape, Scales& scales) {
  constexpr float kPerDoubling = 4;
  constexpr uint32_t kLargest = 0x7fffffff;
  if (shape.rows() < 2) return 0;
  std::vector<float> rows(shape.rows()), columns(shape.row_length);
  for (size_t r = 0; r < rows.size(); ++r) {
    const uint32_t* row = sizes + r * shape.row_length;
    const size_t length = std::min(shape.row_length, shape.count - r * shape.row_length);
    rows[r] = (std::accumulate(row, row + length, uint64_t{0}) + 1.0f) / length;
    const float weight = 1 / rows[r];
    for (size_t c = 0; c < length; ++c) columns[c] += int32_t(row[c] & kLargest) * weight;
  }
  for (float& row : rows) row = kPerDoubling * std::log2(row);
  for (float& column : columns) column = kPerDoubling * std::log2((column + 1) / rows.size());

  double saved = 0;
  if (columns.size() >= kFewestInLine) {
    const float noise = kNoiseOfSizes / columns.size();
    saved += keep_if_it_pays(rows, noise, kPerDoubling, kMaxRowLevel, shape.count, scales.row_levels);
  }
  if (rows.size() >= kFewestInLine) {
    const float noise = kNoiseOfSizes / rows.size();
    saved +=
        keep_if_it_pays(columns, noise, kPerDoubling, kMaxColumnLevel, shape.count, scales.column_levels);
  }
  return saved;
}

}  // namespace weightsmith
