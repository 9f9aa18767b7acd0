// The search for a block's scale and its entries of a codebook.
//
// Under the diagonal of a vector's Hessian, an entry at scale s costs s (s power - match), plus a constant.
// Neither term depends on the scale, so one pass over the codebook serves all the scales. The best then
// rounds the block with feedback: each shelf offers its best entry, and the whole Hessian chooses among them.
#pragma once

#include <cmath>

#include "block_row.hpp"
#include "models.hpp"

namespace weightsmith {
namespace {

#ifdef WEIGHTSMITH_VECTOR_BYTES
using Floats = FloatVector;
#else
using Floats = float;
#endif

constexpr size_t kFloats = sizeof(Floats) / sizeof(float);
constexpr float kNever = 3e38f;

inline Floats floats_at(const float* at) { return load<Floats>(reinterpret_cast<const uint8_t*>(at)); }
inline void put(float* at, Floats values) { store(reinterpret_cast<uint8_t*>(at), 0, values); }

inline size_t least_of(const float* costs, size_t count) {
  size_t best = 0;
  float least = costs[0];
  for (size_t i = 1; i < count; ++i) {
    best = costs[i] < least ? i : best;
    least = smaller(costs[i], least);
  }
  return best;
}

template <size_t kLength>
class CodebookSearch {
  static constexpr size_t kVectors = kLongestCodedBlock / kLength;

 public:
  CodebookSearch(const Codebook& book, const BlockSearch& search) : book_(book), row_(search) {
    for (size_t t = 0; t < kCodebookScales; ++t) multiples_[t] = float(2 * t + 1);
    for (size_t k = 0; k < row_.length; ++k) {
      diagonal_[k] = row_.costs[k];
      for (size_t j = k + 1; j % kLength; ++j) diagonal_[k] += row_.costs[j] * row_.share(j, k) * row_.share(j, k);
    }
    for (size_t start = 0; start < row_.length; start += kLength) {
      float *const powers = powers_[start / kLength], *const shrinks = shrinks_[start / kLength];
      for (size_t i = 0; i < book.count; i += kFloats) {
        Floats power{};
        for (size_t k = 0; k < kLength; ++k) {
          power += diagonal_[start + k] * floats_at(magnitudes(i, k)) * floats_at(magnitudes(i, k));
        }
        put(powers + i, power);
      }
      for (size_t i = 0; i < book.count; ++i) shrinks[i] = 1 / std::sqrt(powers[i]);
    }
  }

  void round(const BlockSearch& search, size_t output) {
    row_.read(search, output);
    uint32_t odd_runs[kCodebookScales] = {};
    const size_t best = best_scale(search.scales[output], odd_runs);
    const float scale = search.scales[output] *= multiples_[best];
    for (size_t start = 0; start < row_.length; start += kLength) {
      aim(start, start + kLength);
      flips(start, odd_runs[best] >> start / kLongestEntry & 1) ? round_vector<true>(start, scale)
                                                                : round_vector<false>(start, scale);
    }
    for (size_t j = 0; j < row_.length; ++j) {
      search.targets[j * search.outputs + output] = codes_[j];
      search.errors[j * search.outputs + output] = errors_[j];
    }
  }

 private:
  // Where two vectors share a parity, both may be odd. `odd_runs` gets a bit for each such pair.
  size_t best_scale(float unit, uint32_t* odd_runs) {
    aim(0, row_.length);
    const bool may_be_odd = book_.has_parity && kLength < kLongestEntry;
    float totals[kCodebookScales] = {};
    for (size_t run = 0; run < row_.length; run += kLongestEntry) {
      float costs[2][kCodebookScales] = {};
      for (size_t start = run; start < run + kLongestEntry; start += kLength) {
        for (int odd = 0; odd <= may_be_odd; ++odd) {
          flips(start, odd) ? add_costs<true>(start, unit, costs[odd])
                            : add_costs<false>(start, unit, costs[odd]);
        }
      }
      for (size_t t = 0; t < kCodebookScales; ++t) {
        const uint32_t odd = may_be_odd & (costs[1][t] < costs[0][t]);
        totals[t] += costs[odd][t];
        odd_runs[t] |= odd << run / kLongestEntry;
      }
    }
    return least_of(totals, kCodebookScales);
  }

  // Finds the values that would cost nothing, given the errors before `start`.
  void aim(size_t start, size_t stop) {
    for (size_t j = start; j < stop; ++j) {
      float wanted = row_.targets[j];
      for (size_t k = 0; row_.has_feedback && k < j; ++k) wanted += row_.share(j, k) * errors_[k];
      aims_[j] = wanted;
      errors_[j] = row_.weights[j] - wanted;
      pulls_[j] = 2 * diagonal_[j] * std::fabs(wanted);
    }
  }

  // An entry takes the signs of the aims. If their parity is wrong, the one that costs least is flipped.
  bool flips(size_t start, bool odd) const {
    for (size_t j = start; j < start + kLength; ++j) odd ^= std::signbit(aims_[j]);
    return book_.has_parity & odd;
  }

  const float* magnitudes(size_t entry, size_t k) const {
    return book_.entries + (entry / kShelves * kLength + k) * kShelves + entry % kShelves;
  }

  // Calls `visit` with each entry's match, on some shelves from the first.
  template <bool kFlips, class Visit>
  void match_entries(size_t start, size_t first, Visit visit) const {
    Floats pulls[kLength];
    for (size_t k = 0; k < kLength; ++k) pulls[k] = Floats{} + pulls_[start + k];
    const float* at = magnitudes(first, 0);
    for (size_t entry = first; entry < book_.count; entry += kShelves, at += kShelves * kLength) {
      Floats sum = pulls[0] * floats_at(at), least = sum;
      WEIGHTSMITH_UNROLL(8)
      for (size_t k = 1; k < kLength; ++k) {
        const Floats term = pulls[k] * floats_at(at + k * kShelves);
        sum += term;
        least = smaller(term, least);
      }
      visit(entry, kFlips ? sum - (least + least) : sum);
    }
  }

  // A shelf's entries are of about one length, so at any scale its best is the one at the least angle.
  template <bool kFlips>
  void add_costs(size_t start, float unit, float* costs) const {
    float closest[kShelves], lengths[kShelves];
    for (size_t first = 0; first < kShelves; first += kFloats) {
      Floats most = Floats{} - kNever, shrink = Floats{} + 1;
      match_entries<kFlips>(start, first, [&](size_t entry, Floats match) {
        const Floats own = floats_at(shrinks_[start / kLength] + entry), closeness = match * own;
        shrink = closeness > most ? own : shrink;
        most = closeness > most ? closeness : most;
      });
      put(closest + first, most);
      put(lengths + first, unit / shrink);
    }
    for (size_t t = 0; t < kCodebookScales; t += kFloats) {
      Floats least = Floats{} + kNever;
      for (size_t shelf = 0; shelf < kShelves; ++shelf) {
        const Floats length = floats_at(multiples_ + t) * lengths[shelf];
        least = smaller(length * (length - closest[shelf]), least);
      }
      put(costs + t, floats_at(costs + t) + least);
    }
  }

  template <bool kFlips>
  void round_vector(size_t start, float scale) {
    float places[kShelves], codes[kLength][kShelves], costs[kShelves];
    for (size_t first = 0; first < kShelves; first += kFloats) {
      Floats least = Floats{} + kNever, place{}, best{};
      match_entries<kFlips>(start, first, [&](size_t entry, Floats match) {
        const Floats cost = scale * floats_at(powers_[start / kLength] + entry) - match;
        best = cost < least ? place : best;
        least = smaller(cost, least);
        place += float(kShelves);
      });
      put(places + first, best);
    }
    for (size_t shelf = 0; shelf < kShelves; ++shelf) {
      const float* const at = magnitudes(uint32_t(places[shelf]), 0) + shelf;
      for (size_t k = 0; k < kLength; ++k) codes[k][shelf] = at[k * kShelves];
    }
    for (size_t first = 0; first < kShelves; first += kFloats) {
      Floats offered[kLength];
      for (size_t k = 0; k < kLength; ++k) offered[k] = floats_at(codes[k] + first);
      give_signs<kFlips>(start, offered);
      put(costs + first, whole_cost(start, scale, offered));
      for (size_t k = 0; k < kLength; ++k) put(codes[k] + first, offered[k]);
    }
    const size_t best = least_of(costs, kShelves);
    for (size_t j = start; j < start + kLength; ++j) {
      codes_[j] = codes[j - start][best];
      errors_[j] = row_.weights[j] - scale * codes_[j];
    }
  }

  template <bool kFlips>
  void give_signs(size_t start, Floats* codes) const {
    Floats least = Floats{} + kNever, weakest{};
    for (size_t k = 0; kFlips && k < kLength; ++k) {
      const Floats term = pulls_[start + k] * codes[k];
      weakest = term < least ? Floats{} + float(k) : weakest;
      least = smaller(term, least);
    }
    for (size_t k = 0; k < kLength; ++k) {
      codes[k] *= std::copysign(1.f, aims_[start + k]);
      if (kFlips) codes[k] = weakest == float(k) ? -codes[k] : codes[k];
    }
  }

  Floats whole_cost(size_t start, float scale, const Floats* codes) const {
    Floats misses[kLength], cost{};
    WEIGHTSMITH_UNROLL(8)
    for (size_t j = 0; j < kLength; ++j) {
      Floats miss = misses[j] = aims_[start + j] - scale * codes[j];
      for (size_t k = 0; k < j; ++k) miss += row_.share(start + j, start + k) * misses[k];
      cost += row_.costs[start + j] * miss * miss;
    }
    return cost;
  }

  const Codebook book_;
  BlockRow row_;
  float multiples_[kCodebookScales], diagonal_[kLongestCodedBlock];
  float aims_[kLongestCodedBlock], pulls_[kLongestCodedBlock];
  float codes_[kLongestCodedBlock], errors_[kLongestCodedBlock];
  alignas(64) float powers_[kVectors][kMostEntries], shrinks_[kVectors][kMostEntries];
};

template <size_t kLength>
void search_rows(const Codebook& book, const BlockSearch& search) {
  CodebookSearch<kLength> rows(book, search);
  for (size_t output = 0; output < search.outputs; ++output) rows.round(search, output);
}

void search_codebook(const Codebook& book, const BlockSearch& search) {
  book.length == kLongestEntry ? search_rows<kLongestEntry>(book, search)
                               : search_rows<kLongestEntry / 2>(book, search);
}

}  // namespace
}  // namespace weightsmith
